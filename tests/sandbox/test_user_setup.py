"""The user's settings come along, and their secrets do not."""

import os
import re

import pytest

from tests.sandbox.test_world import hinted, program
from tests.support.projects import AS_JOB

pytestmark = pytest.mark.needs("files")

SETTINGS = {
    ".npmrc": "registry=https://npm.example/\n//npm.example/:_authToken=SECRET\n_auth = SECRET\n"
    "; old=SECRET\n//other.example/:_authToken=${NPM_TOKEN}\n",
    ".yarnrc.yml": "npmRegistryServer: https://yarn.example\nnpmAuthToken: SECRET\n",
    ".config/pip/pip.conf": "[global]\nindex-url = https://me:SECRET@pip.example/simple\n"
    "extra-index-url =\n  https://SECRET@more.example/\n",
    ".config/uv/uv.toml": '[[index]]\nurl = "https://me:SECRET@uv.example/?token=SECRET"\ndefault = true\n',
    ".cargo/config.toml": '[registries]\na = {index = "sparse+https://cargo.example/", token = "SECRET"}\n',
    ".config/go/env": "GOPROXY=https://me:SECRET@go.example,direct\n",
    ".m2/settings.xml": '<settings xmlns="urn:m"><mirrors><mirror><url>https://maven.example</url></mirror>'
    "</mirrors><servers><server><password>SECRET</password></server></servers></settings>",
    ".gitconfig": '[user]\nname = "A \\"B\\" Ç"\nemail = a@example.invalid\n[github]\ntoken = SECRET\n'
    '[url "https://SECRET@git.example/"]\ninsteadOf = ours:\n[http]\nextraHeader = Authorization: SECRET\n'
    "[commit]\ngpgSign\n[core]\nexcludesFile = ~/.ignored\n"
    '[includeIf "gitdir:project/"]\npath = .work\n',
    ".config/git/config": "[alias]\nst = status\nup = \"!curl -H 'Authorization: token SECRET' x\"\n"
    f'go = "!f() {{ GH=ghp_{"SECRET" * 6} gh; }}; f"\n',
    ".pip/pip.conf": "[global]\nindex-url = https://dl.example/a1SECRETb7Zq93xWp/team/simple\n",
    ".work": "[user]\nemail = work@example.invalid\n[sendemail]\nsmtpPass = SECRET\n",
    ".ignored": "*.swp\n",
    ".cache/ms-playwright/chromium": "",
}
VARIABLES = {
    "HTTPS_PROXY": "http://me:SECRET@proxy.example:8080",
    "http_proxy": "me:SECRET@proxy.example:8080",
    "NO_PROXY": "inner.example",
    "PIP_INDEX_URL": "https://SECRET@variable.example/simple",
    "UV_INDEX_OURS_PASSWORD": "SECRET",
    "CARGO_REGISTRIES_OURS_TOKEN": "SECRET",
    "MAVEN_OPTS": "-Xmx1g -Dhttps.proxyPassword=SECRET",
    "NPM_TOKEN": "SECRET",
    "CC": "clang",
    "CUDA_VISIBLE_DEVICES": "1",
}
EVERYTHING = (
    f"env; cd; find . -type f -exec cat {{}} +; cat {' '.join(f'$REAL/{name}' for name in SETTINGS)}; true"
)


def test_mirrors_and_proxies_come_along_without_their_logins(backend, mur, user):
    user.write(SETTINGS)
    server = mur.serve(env=VARIABLES)
    seen = server.output(server.job(f"REAL={user.home}; {EVERYTHING}")["run_id"], grep="example")
    for host in ("npm", "yarn", "pip", "more", "uv", "cargo", "go", "maven", "git", "inner"):
        assert f"{host}.example" in seen
    assert not re.search("(proxy|variable).example", seen), "a variable with a login is withheld whole"
    leaks = f"REAL={user.home}; ({EVERYTHING}) | grep -c SECRET"
    assert server.job(f"({leaks}) 2>&-")["output"] == "0\n"
    tools = "echo $CC $CUDA_VISIBLE_DEVICES; ls $PLAYWRIGHT_BROWSERS_PATH; grep -c NPM_TOKEN ~/.npmrc"
    assert server.job(tools)["output"] == "clang 1\nchromium\n0\n"
    assert server.job("git config alias.st")["output"] == "status\n"
    assert server.job("echo ${NO_PROXY:-none}", agent="offline")["output"] == "none\n"

    assert hinted(server.job("echo npm error code E401; false"))["read"] == [f"{user.home}/.npmrc"]
    assert "PIP_INDEX_URL" in hinted(server.job("echo pip: 401; false"))["env"]
    granted = mur.shell(filesystem={"read": ["~/.npmrc"]}, env={"allow": ["PIP_INDEX_URL"]})
    assert server.job("(cat ~/.npmrc; env) | grep -c SECRET", agent=granted)["output"] == "4\n"
    by_variable = mur.shell(env={"allow": ["NPM_TOKEN"]})
    assert server.job("grep -c NPM_TOKEN ~/.npmrc", agent=by_variable)["output"] == "1\n"

    user.write({".npmrc": "registry=https://edited.example/\n"})
    assert server.job("cat ~/.npmrc")["output"] == "registry=https://edited.example/\n"


def test_git_commits_as_the_user_from_a_subfolder_and_a_linked_worktree(backend, mur, user):
    user.write(SETTINGS)
    (mur.project / "sub").mkdir()
    mur.repository({"sub/a": "1"})
    mur.git("worktree", "add", "-q", str(linked := mur.folder / "linked"))
    server = mur.serve()
    for cwd, branch in ((mur.project / "sub", "main"), (linked, "linked")):
        job = server.job("touch new x.swp && git add . && git commit -qm x", cwd=cwd)
        assert job["state"] == "done", job["output"]
        assert (
            mur.git("show", "--format=%an %ae", "--name-only", branch).split("\n\n")[0]
            == 'A "B" Ç work@example.invalid'
        )
        assert "swp" not in mur.git("ls-tree", "-r", branch)
    mur.configure(roots=[str(mur.project / "sub")])
    assert server.job("git commit --allow-empty -qm y", cwd=mur.project / "sub")["state"] == "failed"


def test_a_planted_git_file_opens_no_other_repository(backend, server, mur):
    mur.repository({"a": "1"})
    (cwd := mur.folder / "elsewhere").mkdir()
    (cwd / ".git").write_text(f"gitdir: {mur.project}/.git\n")
    server.job(f"touch {mur.project}/.git/planted", cwd=cwd)
    assert not (mur.project / ".git/planted").exists()


def test_tmpdir_is_short_and_the_bundled_capsules_have_many_files(backend, server, mur):
    assert len(server.job("realpath $TMPDIR")["output"]) <= 36
    for capsule in ("shell", "offline"):
        assert server.job("ulimit -n 4096", agent=capsule)["state"] == "done"
    assert server.job("ulimit -n 4096", agent=mur.shell())["state"] == "failed"


def test_a_global_hook_runs_confined_and_can_stop_a_commit(backend, mur, user):
    user.write(
        {".gitconfig": "[core]\nhooksPath = ~/.githooks\n", "private": "CANARY", ".githooks/README": ""}
    )
    program(user.home / "tools/scan", f"cat {user.home}/private; ! git diff --cached | grep -q AKIA")
    (user.home / ".githooks/pre-commit").symlink_to(user.home / "tools/scan")
    server, project = mur.serve(), mur.repository({"f": ""})
    for text, state in (("AKIA", "failed"), ("harmless", "done")):
        job = server.job(f"{AS_JOB}; echo {text} > f; git commit -qam {text}", cwd=project)
        assert (job["state"], "CANARY" in job["output"]) == (state, False)
    assert mur.git("log", "--format=%s") == "harmless\nStart"


# As each manager's installer leaves it: the line in ~/.bashrc, and where its programs lie.
MANAGERS = {
    "pyenv": ('export PYENV_ROOT="$HOME/.pyenv"\neval "$(pyenv init -)"', ".pyenv/shims"),
    "nvm": ('export NVM_DIR="$HOME/.nvm"\n[ -s "$NVM_DIR/nvm.sh" ] && \\. "$NVM_DIR/nvm.sh"', ".nvm/v1/bin"),
    "asdf": ('export PATH="${ASDF_DATA_DIR:-$HOME/.asdf}/shims:$PATH"', ".asdf/shims"),
    "mise": ('eval "$(~/.local/bin/mise activate bash)"', ".local/share/mise/shims"),
    "conda": ('. "$HOME/miniforge3/etc/profile.d/conda.sh"', "miniforge3/condabin"),
    "sdk": (
        '[[ -s "$HOME/.sdkman/bin/sdkman-init.sh" ]] && source "$HOME/.sdkman/bin/sdkman-init.sh"',
        ".sdkman/c/bin",
    ),
    "own": ("PATH=~/opt/tool/bin:$PATH", "opt/tool/bin"),
}
SCRIPTS = {
    "nvm": ".nvm/nvm.sh",
    "conda": "miniforge3/etc/profile.d/conda.sh",
    "sdk": ".sdkman/bin/sdkman-init.sh",
}


def test_a_login_shell_finds_each_version_manager_and_no_secret_of_the_profile(backend, mur, user):
    lines = [line for line, _ in MANAGERS.values()]
    user.write({".bashrc": "\n".join([*lines, "export GH_TOKEN=SECRET"]), ".profile": ". ~/.bashrc\n"})
    user.write({path: f"PATH={user.home}/{MANAGERS[name][1]}:$PATH\n" for name, path in SCRIPTS.items()})
    for name, (_, folder) in MANAGERS.items():
        program(user.home / folder / f"by-{name}", f"echo {name}")
    program(user.home / "envs/active/bin/by-venv", "echo $VIRTUAL_ENV")
    active = {"VIRTUAL_ENV": f"{user.home}/envs/active", "PATH": f"{user.home}/envs/active/bin:{os.defpath}"}
    calls = "; ".join(f"by-{name}" for name in (*MANAGERS, "venv"))
    job = mur.serve(env=active).job(f"bash -lc '{calls}; echo ${{GH_TOKEN:-none}}'")
    assert job["output"].split() == [*MANAGERS, active["VIRTUAL_ENV"], "none"]


def test_a_link_that_leads_to_itself_breaks_nothing(mur, user):
    user.write({"bin/README": ""})
    (user.home / "bin/tool").symlink_to("tool")
    (mur.project / "sub").mkdir()
    mur.repository({"sub/a": "1"})
    server = mur.serve(env={"PATH": f"{user.home}/bin:{mur.env['PATH']}"})
    assert (job := server.job("echo hi | tee b", cwd=mur.project / "sub"))["output"] == "hi\n"
    (mur.project / "sub").rename(mur.project / "moved")
    (mur.project / "sub").symlink_to("sub")
    assert "E-ARG-004" in server.error(
        "parallel_jobs", jobs=[{"description": "true"}], cwd=f"{mur.project}/sub"
    )
    assert "E-RUN-099" not in server.error("mur_job_output", run_id=job["run_id"], job=0, file="absent")
    assert server.job("echo hi > c", cwd=mur.project)["state"] == "done"
