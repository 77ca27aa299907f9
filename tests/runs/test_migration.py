"""The first release's own code writes a store, and goes on running while this one upgrades it."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.model import call
from tests.support.mur import REPOSITORY, Gate, until

FIRST_RELEASE = "e1a6dfb"


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    command = ["git", "-c", "safe.directory=*", "-C", REPOSITORY, "archive", FIRST_RELEASE, "src", "capsules"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this checkout has no history")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


@pytest.fixture
def released(mur, released_source):
    return mur.serve_process(
        program=[sys.executable, "-m", "mur_mcp"], env={"PYTHONPATH": str(released_source)}
    )


def version(mur):
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store:
        return store.execute("PRAGMA user_version").fetchone()[0]


def is_kept(old, new):
    """Every field of a released reply is still there, with its value."""
    if isinstance(old, dict):
        return all(name in new and is_kept(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_kept, old, new))
    return old == new


def test_what_the_first_release_stored_opens_whole_and_resumes(released, mur, model):
    model.script("first reply", "worked", "second reply")
    mur.repository({"f": "1\n"})
    fleet = mur.fleet(members=[mur.agent()], goal="g", loop={"done_when": "command:echo checked"})
    before = [
        released.run("echo kept", "echo old; test -e go", cwd=mur.project),
        released.run("talk", agent="agent"),
        released.fleet(fleet),
        released.run("echo 2 > f", cwd=mur.project, isolation="worktree"),
    ]
    batch, agent, team, isolated = (status["run_id"] for status in before)
    channel = released.output(team, what="channel")
    cut = released.start(
        "echo 3 > g; echo wrote; test -e h || sleep 600", cwd=mur.project, isolation="worktree"
    )
    until(lambda: released.status(cut)["jobs"][0]["output"])
    released.kill()
    assert version(mur) == 1

    server = mur.serve()
    for status in before:
        assert is_kept(status, server.status(status["run_id"])), status
    assert version(mur) == 2
    assert server.output(team, what="channel") == channel
    assert server.output(team, job=-1) == "checked\n"
    assert mur.git("show", f"{server.status(cut)['jobs'][0]['branch']}:g") == "3"
    server.call("mur_job_apply", run_id=isolated)
    assert (mur.project / "f").read_text() == "2\n"
    (mur.project / "go").touch()
    assert server.resume(batch, failed=True)["counts"] == {"done": 2}
    assert server.call("mur_job_output", run_id=batch, job=1, attempt=1)["state"] == "failed"
    assert server.output(batch, job=1, attempt=1) == "old\n"
    assert server.resume(agent, message="more")["jobs"][0]["output"] == "second reply"
    assert "first reply" in model.requests[-1].text
    assert server.resume(team, message="again")["round"] == 2


def test_a_released_server_keeps_its_runs_through_the_upgrade(released, mur, model):
    model.script(call("request_input", prompt="?"), lambda asked: asked.last)
    gate, agent = Gate(mur.project), mur.agent()
    going = released.start(gate.command, "sleep 600", cwd=mur.project)
    asking = released.run("go", agent=agent)["run_id"]
    assert version(mur) == 1

    server = mur.serve()
    assert server.status(asking)["state"] == "blocked"
    assert version(mur) == 2
    assert server.resume(asking, message="blue")["jobs"][0]["output"] == "blue"
    assert "an older mur-mcp" in server.error("mur_job_resume", run_id=going, job=0, deadline="1h")
    assert server.call("mur_job_cancel", run_id=going, job=1)["counts"] == {"running": 1, "stopped": 1}
    gate.open()
    assert released.wait(going)["counts"] == {"done": 1, "stopped": 1}

    gate.path.unlink()
    isolated = released.job("echo 2 > f", cwd=mur.repository({"f": "1\n"}), isolation="worktree")
    assert server.status(isolated["run_id"])["jobs"][0]["branch"] == isolated["branch"]
    # It would run a graph out of order, so it cannot take one over.
    graph = server.start({"name": "a", "description": "sleep 600"}, {"description": "true", "after": ["a"]})
    assert released.call("mur_job_cancel", run_id=graph)["counts"] == {"stopped": 2}
    assert "needs a newer" in released.error("mur_job_resume", run_id=graph)
