"""With no constraints file, at both ends of what pyproject.toml allows."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.model import call
from tests.support.mur import REPOSITORY, trace

pytestmark = pytest.mark.install
RESOLUTIONS = {"newest": ("highest", "py314"), "lowest": ("lowest-direct", "py311")}


@pytest.fixture(scope="module", params=RESOLUTIONS)
def installed(request, wheel, tools, tmp_path_factory):
    resolution, python = RESOLUTIONS[request.param]
    venv = tmp_path_factory.mktemp("venv")
    env = {name: value for name, value in os.environ.items() if not name.endswith("_CONSTRAINT")}
    subprocess.run(["uv", "venv", "--python", tools / python / "bin/python", venv], cwd=venv, check=True)
    # Named as a requirements file too, since uv takes only those as direct dependencies.
    wanted = [wheel, "-r", shutil.copy(REPOSITORY / "pyproject.toml", venv)]
    install = ["uv", "pip", "install", "--python", venv, "--only-binary", ":all:", "--resolution", resolution]
    subprocess.run([*install, *wanted], cwd=venv, env=env, check=True)
    return venv / "bin"


@pytest.fixture
def program(mur, installed):
    mur.env.pop("PYTHONPATH", None)
    mur.env["PATH"] = f"{installed}:{mur.env['PATH']}"
    return [installed / "mur-mcp"]


@pytest.fixture
def server(mur, program):
    return mur.serve_process(program=[str(program[0])])


def test_the_demo_and_the_command_line(mur, program):
    def run(*arguments):
        return subprocess.check_output([*program, *arguments], env=mur.env, cwd=mur.project, text=True)

    assert "Every job ended as planned" in run("demo")
    assert "Usage" in run("jobs", "--help")
    run("limits", "--global", "--deadline", "7m")
    assert "7m" in (mur.home / "config.yaml").read_text()


def test_a_component(server):
    job = server.job("one two three", agent="wordcount")
    assert job["state"] == "done"
    assert "3" in job["output"]


def test_an_agent_in_a_copy(mur, model, server):
    model.script(call("bash", command="echo made > new.txt"), "finished")
    job = server.job("make a file", agent=mur.agent(), cwd=mur.repository({"f": "1\n"}), isolation="copy")
    assert (job["state"], job["output"]) == ("done", "finished")
    server.call("mur_job_apply", run_id=job["run_id"])
    assert (mur.project / "new.txt").read_text() == "made\n"


def test_an_acp_job(mur, server):
    stand_in = shutil.copy(REPOSITORY / "tests/support/acp_agent.py", mur.project)
    agent = mur.agent(
        inference={"transport": "acp", "command": "python", "args": [str(stand_in)]},
        capabilities={"shell": {"allow": ["bash"]}, "network": {"allow": ["*"]}},
    )
    usage = {"inputTokens": 70, "outputTokens": 30, "totalTokens": 100}
    steps = [("say", "hello"), ("ask", "execute"), ("result", {"stopReason": "end_turn", "usage": usage})]
    job = server.job(json.dumps(steps), agent=agent, cwd=mur.project)
    assert (job["state"], job["output"]) == ("done", "allow_once")
    assert trace(job, "session_end")[0]["total_input_tokens"] == 70
