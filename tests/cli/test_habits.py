"""Flows, short names, following and completion."""

import sys

import pexpect
import pytest

from tests.support.mur import PROGRAM, Gate, free_port

FLOW = """\
cwd: .
fail_fast: true
deadline: 5min
jobs:
  - {name: build, description: echo built > page}
  - name: web
    description: PYTHON -m http.server PORT --bind 127.0.0.1
    ready: port:PORT
    after: [build]
  - name: test
    description: exec 3<>/dev/tcp/127.0.0.1/PORT; printf 'GET /page\\r\\n\\r\\n' >&3; cat <&3
    after: [web]
  - description: true
"""


def test_a_flow_runs_in_its_own_folder(mur):
    flow = mur.project / "flow.yaml"
    flow.write_text(FLOW.replace("PORT", str(free_port())).replace("PYTHON", sys.executable))
    assert mur.cli("jobs", "--flow", flow, "--json")["counts"] == {"done": 4}
    assert mur.cli("output", "last", "--job", "test").endswith("built\n")
    assert "after web:" in mur.cli("watch", "last", "--once", env={"COLUMNS": "160"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "jobs: [{description: ls, afer: [a]}]",
            "flow.yaml: unknown argument 'jobs[0].afer' — did you mean 'after'",
        ),
        ("jobs: [{description: ls}]\nyes: true", "a file cannot approve"),
        ("jobs: [{description: ls}]\ngrants: {read: [/]}", "a file cannot grant"),
        ("", "missing argument 'jobs'"),
    ],
)
def test_a_bad_flow_names_the_cause(mur, text, cause):
    assert cause in mur.cli("jobs", "--flow", mur.write("flow.yaml", text), code=2)


def test_flags_state_a_workflow(mur):
    tasks = ["echo up; sleep 600", "test -t 0 && test -e tried || { touch tried; exit 1; }", "echo b; exit 1"]
    flags = ["--name", "db", "--name", "a", "--name", "b", "--ready", "db=output:up", "--after", "a=db"]
    flags += ["--after", "b=a,db", "--terminal", "--retries", "1", "--memory", "1G", "--show", "problems"]
    status = mur.cli("jobs", *tasks, *flags, "--cwd", mur.project, "--json", code=1)
    assert status["counts"] == {"done": 2, "failed": 1}
    assert (status["jobs"][0]["name"], status["jobs"][0]["attempts"]) == ("b", 2)
    assert "names no job" in mur.cli("jobs", "true", "--after", "a=b", code=2)


def test_a_run_by_its_start_or_as_last(mur):
    assert "no run recorded" in mur.cli("status", "last", code=2)
    for run_id in ("apple", "apricot"):
        assert "pass --cwd ." in mur.cli("jobs", f"echo {run_id}", "--run-id", run_id)
    assert mur.cli("output", "app") == "apple\n"
    assert mur.cli("output", "last") == "apricot\n"
    assert "choose from: apricot, apple" in mur.cli("cancel", "ap", code=2)


def test_follow_prints_each_line_as_it_comes_and_ends_with_the_job(server, mur):
    gate = Gate(mur.project)
    server.start(f"echo one; {gate.command}; echo two", cwd=mur.project)
    following = mur.popen("output", "last", "--follow")
    assert following.stdout.readline() == "one\n"
    gate.open()
    assert following.stdout.read() == "two\n"
    assert following.wait() == 0


def test_a_file_of_the_job(mur):
    mur.cli("run", "shell", "--task", "seq 5000 > numbers")
    assert mur.cli("output", "last", "--file", "numbers").split() == [str(n + 1) for n in range(5000)]


def test_murmurs_spellings(mur):
    manifest = {"name": "m", "version": "1", "capabilities": {"shell": {"allow": ["echo"]}}}
    assert mur.cli("run", mur.write("any where/murmur.yaml", manifest), "--task", "echo hi").startswith(
        "hi\n"
    )
    events = mur.cli("trace", "show", "last", "--json")
    mur.cli("run", "shell", "--task", "true")
    assert mur.cli("trace", "show", "--session", events[0]["session_id"], "--json") == events


def test_q_leaves_watch(mur):
    mur.cli("jobs", "sleep 0.1")
    watching = pexpect.spawn(PROGRAM[0], [*PROGRAM[1:], "watch"], env=mur.env | {"TERM": "xterm"}, timeout=60)
    watching.expect(r"\d\.\ds")
    watching.send("q")
    watching.expect(pexpect.EOF)
    assert watching.wait() == 0


def test_a_shell_completes_commands_runs_and_jobs(mur):
    mur.cli("jobs", "true", "--name", "lint", "--run-id", "apple")

    def complete(line):
        asked = {"_MUR_MCP_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return mur.popen(env=asked).communicate()[0].split()

    assert complete("mur-mcp wat") == ["watch"]
    assert complete("mur-mcp status a") == ["apple"]
    assert complete("mur-mcp output apple --job l") == ["lint"]
