"""A project's lasting home and /tmp, and that no write is swallowed."""

import os
import re
from pathlib import Path

import pytest

from mur_mcp.sandbox.home_upkeep import collect_homes, lasting_folders
from tests.sandbox.test_world import hinted
from tests.support.mur import Gate, until

pytestmark = pytest.mark.needs("files")


def test_a_projects_home_lasts_and_reaches_no_other_project(backend, mur, user):
    user.write({".gitconfig": "[user]\nname = First\n", ".local/bin/theirs": "", ".aws/config": "granted\n"})
    (other := mur.folder / "other").mkdir()
    server, project = mur.serve(), mur.repository({"f": ""})

    def output(line, **options):
        return server.job(f"({line}) 2>&-", **{"cwd": project} | options).get("output", "").split()

    made = "~/.top ~/.cache/x ~/.local/bin/mine ~/.gradle/init.gradle"
    output(f"mkdir -p ~/.gradle ~/.local/bin; echo one | tee {made}; git config --global a.b set")
    assert output(f"cat {made}; git config a.b") == ["one"] * 4 + ["set"]
    assert output(f"cat {made}; git config a.b", cwd=other) == []
    assert sorted(
        path.name for path in user.home.rglob("*") if path.is_file() and mur.home not in path.parents
    ) == [
        ".gitconfig",
        "config",
        "theirs",
    ]

    assert output(f"cat {made}; echo two | tee {made} ~/.apart > /dev/null", isolation="copy") == ["one"] * 4
    assert output(f"cat {made} ~/.apart") == ["one"] * 4, "an isolated job keeps its writes apart"

    # A grant in the home folder is for that job alone, whose other writes still last.
    granted = mur.shell(filesystem={"read": ["~/.aws"]})
    line = (
        "cat ~/.aws/config ~/.top; rm -r ~/.gradle; echo new | tee ~/.new ~/.local/new ~/.cache/x > /dev/null"
    )
    assert output(line, agent=granted) == ["granted", "one"]
    assert output("cat ~/.aws/config ~/.gradle/* ~/.new ~/.local/new ~/.cache/x") == ["new"] * 3

    user.write({".gitconfig": "[user]\nname = Second\n"})
    assert output("git config --global user.name") == ["Second"]
    # Whatever a job leaves in the way, the server writes through no link, and the next job starts.
    (target := mur.folder / "target").mkdir()
    output(f"mv ~/.config ~/.moved; ln -s {target} ~/.config")
    user.write({".config/pip/pip.conf": "[global]\n"})
    assert output("cat ~/.config/pip/pip.conf") == ["[global]"]
    assert not list(target.iterdir())


def test_a_plain_file_in_the_home_folder_fails_loudly_and_the_hinted_grant_works(backend, mur, user):
    user.write({"Documents/old": "", ".bashrc": "theirs\n"})
    server, data = mur.serve(), mur.project / "data.db"
    data.write_text("rows")
    moved = server.job("mv data.db ~/backup.db", cwd=mur.project)
    assert (moved["state"], data.read_text()) == ("failed", "rows")
    assert hinted(moved) == {"write": [f"{user.home}/backup.db"]}
    for line in ("echo >> ~/.bashrc", "cd; mkdir -p Documents/new"):
        assert server.job(line, cwd=mur.project)["state"] == "failed"

    unseen = server.job("cp data.db $(cd; pwd)/copy.db", cwd=mur.project)
    assert unseen["state"] == "failed"
    kept = re.search(r"E-CAP-004.*~/copy.db .* is kept in ([\w/.-]*\w)", str(unseen))[1]
    assert Path(kept, "copy.db").read_text() == "rows"
    assert server.job("true", cwd=mur.project)["state"] == "done"
    collect_homes(mur.home, 0, 0)
    assert [each.kept for each in lasting_folders(mur.home)] == [(f"{kept}/copy.db",)]

    granted = mur.shell(filesystem=hinted(moved))
    assert server.job("mv data.db ~/backup.db", cwd=mur.project, agent=granted)["state"] == "done"
    assert (user.home / "backup.db").read_text() == "rows"


@pytest.mark.needs("sandbox")
def test_tmp_lasts_is_named_and_shows_the_hosts_latest_write(user, server, mur):
    script, project = mur.folder / "script", mur.repository({"f": ""})
    name = f"made-{os.urandom(4).hex()}"
    script.write_text("first\n")
    # While a job runs, the overlay stays mounted, and remembers what it has looked up.
    gate = Gate(mur.folder / "project", ".git/gate")
    holder = server.start(f"cat {script}; {gate.command}", cwd=project)
    with gate.reached():
        job = server.job(f"echo 1 > /tmp/{name}; echo 2 > /var/tmp/{name}", cwd=project)
        files = {seen: Path(path).read_text() for seen, path in job["tmp_files"].items()}
        assert files == {f"/tmp/{name}": "1\n", f"/var/tmp/{name}": "2\n"}
        script.with_name("draft").write_text("second\n")
        script.with_name("draft").replace(script)
        assert server.job(f"cat {script}; echo job >> {script}", cwd=project)["output"] == "second\n"
        until(
            lambda: (
                script.write_text("third\n")
                and server.job(f"cat {script}", cwd=project)["output"] == "third\n"
            )
        )
    server.wait(holder)
    line = f"cat /tmp/{name}; echo 3 > /tmp/{name}"
    assert server.job(line, cwd=project, isolation="copy")["output"] == "1\n"
    later = server.job(f"cat /tmp/{name}", cwd=project)
    assert (later["output"], "tmp_files" in later) == ("1\n", False)
    assert not Path("/tmp", name).exists()


def test_the_lasting_folder_is_bounded_and_collected(mur):
    mur.configure(host=mur._settings.get("host", {}) | {"project_home_max_bytes": "3MiB"})
    server = mur.serve()
    server.job("head -c 2M /dev/zero | tee ~/.installed > ~/.cache/large", cwd=mur.project)
    (folder,) = lasting_folders(mur.home)
    assert folder.project == str(mur.project)
    until(lambda: not (folder.folder / "home/.cache/large").exists())
    assert server.job("test -s ~/.installed && touch ~/.cache/again", cwd=mur.project)["state"] == "done"
    collect_homes(mur.home, 0, 1 << 30)
    assert not folder.folder.exists()
    assert server.job("test ! -e ~/.installed && touch ~/.new", cwd=mur.project)["state"] == "done"
