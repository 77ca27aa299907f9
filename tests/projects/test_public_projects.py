"""With no grants, a project's own tests end in a job and in a copy as they do in a plain shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.projects


class Suite(NamedTuple):
    command: str
    # Finds the lines that say how each test ended.
    outcomes: str
    # A line that shows that the suite really ran.
    proof: str
    setup: str = "true"


def python(extras="", options=""):
    pip = '"$PYTHON" -m pip --python .venv/bin/python install -q --no-index -f "$WHEELS"'
    return Suite(
        f". .venv/bin/activate && pytest -q -rA --tb=no --show-capture=no tests {options}",
        r"^(?:PASSED|FAILED|ERROR|XFAIL|XPASS) \S+|^SKIPPED \[\d+\] \S+",
        r"\b\d\d+ passed",
        f'"$PYTHON" -m venv --without-pip .venv && {pip} pytest-rerunfailures -e .{extras}',
    )


def node(files):
    return Suite(f"npx tape {files}", r"^(?:not )?ok \d+", r"# pass +\d\d+")


# One heap size for all: by default it follows the memory limit, and one test passes by chance near 6 GB.
JAVA = """export CLASSPATH='lib/*:classes:src/main/resources:src/test/resources' &&
javac -nowarn -encoding UTF-8 -d classes $(find src/main src/test -name '*.java') &&
java -Xmx1g -Dfile.encoding=UTF-8 org.junit.runner.JUnitCore $(cd src/test/java &&
  find . -name '*Test.java' ! -name '*Abstract*' ! -name '*Performance*' | sort |
  sed 's|^./||; s|.java$||; s|/|.|g')"""

SUITES = {
    # First, since it spends minutes asleep. It races with its children, so a failure must come three times.
    # Left out: five more minutes of sleep, and a test that passes by chance in a plain shell.
    "pexpect": python(options="--reruns 2 -k 'not (test_performance or test_socket or existing_spawn)'"),
    "click": python(),
    "flask": python("[async,dotenv]"),
    "markupsafe": python(),
    "minimist": node("'test/**/*.js'"),
    "fastq": node("test/test.js test/promise.js"),
    "lz4": Suite(
        "make -C programs lz4 CFLAGS=-O1 && make check CFLAGS=-O1",
        r"^ *-+ .*test.*|^make.*Error.*",
        "test content size|test frame conc",
    ),
    "semver": Suite(
        "cargo test --offline --tests",
        r"^test \S+ \.\.\. \w+",
        r"ok\. \d\d+ passed",
        # Its one dependency is optional, and cargo would look it up all the same.
        r"sed -i '/^\[dependencies.serde\]/,/^$/d' Cargo.toml",
    ),
    "pflag": Suite("go test -vet=off -count=1 -v .", r"^ *--- \w+: \S+", "--- PASS: TestEverything"),
    "libcommons-codec-java": Suite(JAVA, r"^\d+\) \S+|^OK .*|^Tests run.*", r"(OK \(|Tests run: )\d{3}"),
}


def checkout(name, folder):
    fetched = Path(os.environ["MUR_TEST_PROJECTS"])
    shutil.copytree(fetched / name, folder, symlinks=True)
    (folder / ".git-exclude").write_text(".venv\nnode_modules\ntarget\n__pycache__\n")
    commit = "git init -q && mv .git-exclude .git/info/exclude && git add -A && git commit -qm Start"
    env = os.environ | {"PYTHON": sys.executable, "WHEELS": str(fetched / "wheels")}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    subprocess.run(["bash", "-ec", f"{SUITES[name].setup} && {commit}"], cwd=folder, env=env, check=True)
    return folder


@pytest.mark.parametrize("name", SUITES)
def test_its_tests_end_alike(mur, name):
    mur.env["LANG"] = "C.UTF-8"
    suite, server = SUITES[name], mur.serve_process()
    folders = {how: checkout(name, mur.project / how) for how in ("shell", "none", "copy")}
    runs = {how: server.start(suite.command, cwd=folders[how], isolation=how) for how in ("none", "copy")}
    shell = subprocess.run(
        ["bash", "-c", suite.command],
        cwd=folders["shell"],
        env=mur.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )

    def outcomes(text):
        assert re.search(suite.proof, text), text[-3000:]
        return sorted(re.findall(suite.outcomes, text, re.MULTILINE))

    for how, run_id in runs.items():
        (job,) = server.wait(run_id)["jobs"]
        output = Path(job["folder"], "out/result.txt").read_text(errors="replace")
        assert outcomes(output) == outcomes(shell.stdout), how
        assert job["exit_code"] == shell.returncode, how
