"""`filesystem.deny` takes patterns as .gitignore does, and no entry that would close nothing."""

import subprocess

import pytest
from pydantic import ValidationError

from mur_mcp.config.capabilities import DenyList, Filesystem

FILES = ".env a/.env a/b/.env a/.env.example a/.env.local top.pem a/k.pem keys/k a/keys/k a/x[1]/f a/b/keys"


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{name}\n")


@pytest.mark.parametrize(
    "entries",
    [
        "**/.env",
        ".env",
        ".env* !.env.example",
        "keys/",
        "keys !k",
        "a/*.pem",
        "./*.pem",
        "a/**",
        r"x\[1]",
        "[ab]/.e?v",
    ],
)
def test_relative_patterns_close_what_git_ignores(tmp_path, entries):
    plant(project := tmp_path / "my [project]", FILES.split())
    (project / ".gitignore").write_text(
        "\n".join(line.removeprefix(".") if line[:2] == "./" else line for line in entries.split())
    )
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    ignored = subprocess.check_output(["git", "check-ignore", *FILES.split()], cwd=project, text=True).split()
    denied = Filesystem(deny=tuple(entries.split())).denied(project)
    assert [name for name in FILES.split() if denied.closes(f"{project}/{name}", False)] == ignored
    found = DenyList(denied.search(denied.roots), None)
    assert [name for name in FILES.split() if found.closes(f"{project}/{name}", False)] == ignored


@pytest.mark.parametrize(
    "entry",
    ["", "!", "#x", "a[b", "a\\", "../x", "~nobody-here/x", "$HOME/x", "*.{a,b}", "/**/.env", "/proc/1"],
)
def test_an_entry_that_cannot_be_enforced_is_refused(entry):
    with pytest.raises(ValidationError):
        Filesystem(deny=(entry,))


@pytest.mark.needs("files")
def test_a_job_cannot_read_what_a_pattern_matches(backend, mur, user):
    plant(user.home, ["code/other/a/.env", "code/other/a/open"])
    plant(mur.project, ["a/b/k.pem", "a/b/open"])
    server = mur.serve()
    line = "cat a/b/k.pem a/b/open ~/code/other/a/.env ~/code/other/a/open 2>&-"
    closed = mur.shell(filesystem={"read": ["~/code"], "deny": ["~/code/**/.env", "*.pem"]})
    opened = mur.shell("opened", filesystem={"read": ["~/code"]})
    assert len(server.job(line, agent=opened, cwd=mur.project)["output"].split()) == 4
    assert server.job(line, agent=closed, cwd=mur.project)["output"].split() == [
        "a/b/open",
        "code/other/a/open",
    ]
    later = server.run("echo new > a/b/new.pem", cwd=mur.project)
    assert later["counts"] == {"done": 1}
    assert server.job("cat a/b/new.pem", agent=closed, cwd=mur.project)["state"] == "failed"
