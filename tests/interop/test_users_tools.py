"""Real tools behave in a job as in a terminal. The lane runs it as root and as a user."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ordinary_work as work
from tests.support.mur import REPOSITORY

pytestmark = pytest.mark.interop

PACKAGE = '{"name": "from-npm", "version": "1.0.0", "bin": {"from-npm": "cli.js"}}'
INSTALLS = (
    "python3 -m pip install -q --user --no-index --break-system-packages tiny-1-py3-none-any.whl",
    "cd node && npm install -g --no-audit ./$(npm pack --silent)",
    "cargo new -q --vcs none from-cargo && cargo install -q --offline --path from-cargo",
)


@pytest.fixture(params=["namespaces", "landlock"])
def server(request, mur):
    mur.configure(host={"sandbox": request.param, "allow_no_cgroup": True})
    mur.env |= {"HOME": str(work.make_home(mur.folder / "user")), **work.toolchain_variables()}
    return mur.serve_process()


def test_what_one_call_installs_the_next_can_run_and_another_project_cannot(server, mur):
    project = work.make_project(mur.project)
    work.write_files(
        project, {"node/package.json": PACKAGE, "node/cli.js": "#!/usr/bin/env node\nconsole.log(1)"}
    )
    status = server.run(*INSTALLS, cwd=project)
    assert status["state"] == "done", status
    uses = ("python3 -c 'import tiny'", "from-npm", "from-cargo")
    for isolation in ("none", "copy"):
        assert server.run(*uses, cwd=project, isolation=isolation)["counts"] == {"done": 3}, server.text
    (other := mur.folder / "other").mkdir()
    assert server.run(*uses, cwd=other)["counts"] == {"failed": 3}
    assert not list((mur.folder / "user").rglob("from-*"))


def test_a_tool_prints_what_it_prints_in_a_shell(server, mur):
    lines = ("java -version", "javac -version", "node -p 1", "git config -l --system")
    for line in lines:
        plain = work.in_a_plain_shell(f"({line}) 2>&1", mur.project, mur.env)
        assert server.job(line, cwd=mur.project)["output"] == plain.stdout, line


def test_mise_finds_the_version_that_the_user_chose(server, mur):
    installed = ".local/share/mise/installs/node/9.9.9/bin/node"
    files = {".config/mise/config.toml": '[tools]\nnode = "9.9.9"\n', installed: "#!/bin/sh\necho chosen\n"}
    work.write_files(user := mur.folder / "user", files)
    (user / installed).chmod(0o755)
    line = "MISE_OFFLINE=1 mise exec -- node"
    assert work.in_a_plain_shell(line, mur.project, mur.env).stdout == "chosen\n"
    assert server.job(line, cwd=mur.project)["output"] == "chosen\n"


def test_ssh_takes_a_file_that_the_systems_settings_include(server):
    """as_user.py puts one there, which root owns."""
    expected = subprocess.check_output("ssh -TG included.invalid | grep ^port", shell=True, text=True)
    assert expected == (
        "port 2202\n" if Path("/etc/ssh/ssh_config.d/mur-test.conf").exists() else "port 22\n"
    )
    assert server.job("ssh -TG included.invalid | grep ^port")["output"] == expected


def test_address_sanitizer_under_rlimits_names_a_setting_that_works(mur):
    mur.configure(host={"allow_no_cgroup": True})
    program = [sys.executable, str(REPOSITORY / "tests/support/lesser_host.py"), "no-cgroup"]
    server = mur.serve_process(program=program)
    line = "echo 'int main() {}' | gcc -fsanitize=address -xc - && ./a.out"
    job = server.job(line)
    assert job["state"] == "failed"
    field, value = re.search(r"`(\w+): (\w+)`", job["advice"]).groups()
    assert server.job(line, agent=mur.shell(resources={field: value}))["state"] == "done"
