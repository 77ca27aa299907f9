"""Each real CLI as an MCP client, set up as `mur-mcp config` says."""

import json
import re
import shlex
import subprocess

import pytest

from mur_mcp.config.agent_clis import read_settings
from tests.clients.scripted import Reply
from tests.runs.test_replies import PIXEL
from tests.support.mur import Gate
from tests.support.standing import standing_servers

pytestmark = pytest.mark.clients

HEADLESS = {
    "claude": ["claude", "-p", "go"],
    "codex": ["codex", "exec", "--skip-git-repo-check", "go"],
    "gemini": ["gemini", "--skip-trust", "-p", "go"],
    "opencode": ["opencode", "run", "go"],
}


def run(mur, command):
    """The CLI is told nothing of mur-mcp but its entry."""
    env = {name: value for name, value in mur.env.items() if name != "MUR_HOME"}
    env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    done = subprocess.run(command, env=env, cwd=mur.project, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def add_our_entry(mur, cli, user, *options):
    """Returns the headless command, with our tools allowed as the printed advice says."""
    entry, advice = mur.popen("config", cli.client, *options).communicate()
    allowance = re.search("(?m)^`.*` cannot ask .*?: (.*)$", advice)
    assert not allowance or allowance[1] not in entry
    if cli.name == "codex":
        with (user / ".codex/config.toml").open("a") as file:
            file.write(entry.replace("]\n", f"]\n{allowance[1]}\n", 1))
    else:
        run(mur, shlex.split(re.search("Run:\n(.*)", advice)[1]))
    if cli.name == "gemini":
        settings = read_settings(file := user / ".gemini/settings.json")
        settings["mcpServers"]["mur"] |= json.loads(f"{{{allowance[1]}}}")
        file.write_text(json.dumps(settings))
    return HEADLESS[cli.name] + (allowance[1].split() if cli.name == "claude" else [])


def calling(*calls):
    """A model that finds our tools, makes these calls in turn, and repeats the last answer."""
    left = list(calls)

    def script(request):
        if not left:
            return Reply(f"It said: {request.results[-1]}")
        if request.offered(left[0][0]):
            return Reply(call=left.pop(0))
        if len(request.results) > len(calls) + 3:
            return Reply(f"No such tool among {request.tools}")
        if request.offered("ToolSearch"):
            return Reply(call=("ToolSearch", {"query": "mur", "max_results": 30}))
        return Reply(call=("tool_search", {"query": left[0][0], "limit": 30}))

    return script


def test_it_runs_a_workflow_from_our_entry(mur, cli, user, model):
    jobs = [{"description": "echo 6 > a"}, {"description": "echo answer-$(($(cat a) * 7))"}]
    model.script = calling(
        ("parallel_jobs", {"jobs": jobs, "cwd": str(mur.project), "max_concurrency": 1, "run_id": "sum"}),
        ("mur_job_status", {"run_id": "sum", "wait_seconds": 45}),
        ("mur_job_output", {"run_id": "sum", "job": 1}),
    )
    assert "answer-42" in run(mur, add_our_entry(mur, cli, user))
    assert mur.cli("status", "sum", "--json")["state"] == "done"


def test_what_its_model_receives(mur, cli, user, model):
    """Prints each result as the model got it, so that `run.sh -rP` shows them."""
    mur.env["PIP_INDEX_URL"] = "http://mirror.invalid/simple"
    command = add_our_entry(mur, cli, user)

    def start(name, task, seconds):
        return "parallel_jobs", {"jobs": [{"description": task}], "run_id": name, "wait_seconds": seconds}

    wait = ("mur_job_status", {"run_id": "slow", "wait_seconds": 0.5})
    model.script = calling(
        start("hi", "echo hi", 45),
        start("shot", f"echo $PIP_INDEX_URL; echo {PIXEL} | base64 -d > shot.png", 45),
        start("slow", "seq 5000; sleep 600", 0),
        ("mur_job_output", {"run_id": "slow", "grep": "5000", "wait_seconds": 45}),
        wait,
        wait,
        ("mur_job_output", {"run_id": "shot", "file": "shot.png"}),
    )
    run(mur, command)
    hi, shot, _, _, first, second, _ = received = model.requests[-1].results[-7:]
    print(cli.name, *(f"--- {len(each.encode())} bytes\n{each[:600]}" for each in received), sep="\n")
    assert "state: done" in hi
    assert "output_bytes" not in hi
    assert "mirror.invalid" in shot
    assert "4999" in first
    assert "4999" not in second
    # With the wrapping that the CLI adds.
    assert max(len(hi.encode()), len(second.encode())) < 300
    # opencode converts the image.
    assert re.search("iVBORw0KGgo|data:image/", model.requests[-1].text.partition("a png image")[2])


def test_work_outlives_it_with_a_standing_entry(mur, cli, user, model):
    gate = Gate(mur.project)
    jobs = [{"description": f"{gate.command}; echo outlived"}]
    model.script = calling(("parallel_jobs", {"jobs": jobs, "cwd": str(mur.project), "run_id": "long"}))
    mur.stack.callback(lambda: [server.terminate() for server in standing_servers(mur)])
    assert "dispatched" in run(mur, add_our_entry(mur, cli, user, "--standing"))
    server = mur.serve()
    assert server.status("long")["liveness"] == "alive"
    gate.open()
    assert server.wait("long")["jobs"][0]["output"] == "outlived\n"
