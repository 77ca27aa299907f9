"""Each release's own code writes a store, and this one opens it."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.mur import REPOSITORY, until

pytestmark = pytest.mark.large
VERSIONS = {"e1a6dfb": 1, "3878fd1": 2}


@pytest.fixture(scope="module", params=VERSIONS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released_source(tmp_path_factory, release):
    command = ["git", "-c", "safe.directory=*", "-C", REPOSITORY, "archive", release, "src", "capsules"]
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


def test_what_a_release_stored_opens_whole_and_resumes_once_its_server_has_gone(
    release, released, mur, model
):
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
    if VERSIONS[release] > 1:
        first = {"name": "first", "description": "test -e go"}
        graph = released.run(
            first, {"description": "echo second", "after": ["first"]}, cwd=mur.project, retries=1
        )
        copied = released.run("echo new > copied", cwd=mur.project, isolation="copy")
        before += [graph, copied]

    server = mur.serve()
    assert f"`kill {released.pid}`" in server.error("mur_job_status", run_id=batch)
    assert released.job("echo unharmed")["output"] == "unharmed\n"
    released.kill()
    assert version(mur) == VERSIONS[release]
    for status in before:
        assert is_kept(status, server.status(status["run_id"])), status
    assert version(mur) == 3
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
    if VERSIONS[release] > 1:
        assert server.call("mur_job_apply", run_id=copied["run_id"])["files"] == ["copied"]
        jobs = server.resume(graph["run_id"], failed=True)["jobs"]
        assert [(job["attempts"], job["output"]) for job in jobs] == [(3, ""), (1, "second\n")]
