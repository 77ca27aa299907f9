"""Isolated work as each release really left it: saved, on a branch, and open under a server that died."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mur import REPOSITORY, until
from tests.support.projects import BACK_ENDS, apply, done, git, large, repository, write

pytestmark = pytest.mark.large
LINES = "".join(f"{number}\n" for number in range(1, 10))


def released(mur, release):
    command = ["git", "-c", "safe.directory=*", "-C", REPOSITORY, "archive", release, "src", "capsules"]
    if (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this checkout has no history")
    (source := mur.folder / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    env = {"PYTHONPATH": str(source / "src")}
    return mur.serve_process(program=[sys.executable, "-m", "mur_mcp"], env=env)


def left_open(server, task, project, isolation):
    run_id = server.start(f"{task}; echo wrote; sleep 600", cwd=project, isolation=isolation)
    until(lambda: server.status(run_id)["jobs"][0]["output"])
    server.kill()
    return {"run_id": run_id, "job": 0}


def test_the_first_releases_branches_are_applied_and_resumed(mur):
    old, project = released(mur, "e1a6dfb"), repository(mur.project, {"f": LINES, "g": ""})
    saved = done(old, "echo again >> g", project)
    dead = left_open(old, "sed -i s/1/job/ f; git init -q d; echo new > d/new", project, "worktree")

    server = mur.serve()
    write(project, {"f": LINES.replace("9", "user")})
    assert apply(server, dead)["files"] == ["d/new", "f"]
    assert (project / "f").read_text() == LINES.replace("9", "user").replace("1", "job")
    assert git(project, "show", server.all_jobs(dead["run_id"])[0]["branch"] + ":d/new") == "new"
    assert server.resume(saved["run_id"], job=0)["jobs"][0]["branch"] == saved["branch"]
    assert git(project, "show", f"{saved['branch']}:g") == "again\nagain"
    assert git(project, "rev-list", "--count", f"HEAD..{saved['branch']}") == "2"


@pytest.mark.parametrize("back_end", [BACK_ENDS[0], pytest.param(BACK_ENDS[1], marks=pytest.mark.large)])
def test_pickled_snapshots_open_whole_and_run_nothing(mur, back_end):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": back_end})
    project = repository(mur.project, {"f": LINES, "g": "", "gone": "", ".gitignore": "deps/\ndist/\n"})
    write(project, {"dirty": "the user's\n", **large("deps")})
    (project / "absolute").symlink_to(project / "f")
    old = released(mur, "3878fd1")
    first = {
        "name": "a",
        "description": "sed -i s/1/a/ f; rm gone; mkdir dist; echo built | tee dist/x deps/y",
    }
    second = {"description": "sed -i s/a/b/ f; head -c 300000 /dev/zero > big", "after": ["a"]}
    chain = old.run(first, second, cwd=project, isolation="copy")["run_id"]
    diff = old.output(chain, job=1, what="diff")
    branched = done(old, "echo again >> g; cat deps/n; echo n >> deps/n", project)
    hostile = done(old, "touch h", project, "copy")
    dead = left_open(old, "echo dead > new", project, "worktree")
    (snapshot := Path(hostile["folder"], "snapshot")).unlink()
    runs_a_command = type("", (), {"__reduce__": lambda _: (open, (str(mur.folder / "ran"), "w"))})
    snapshot.write_bytes(pickle.dumps(runs_a_command()))

    server = mur.serve()
    assert server.output(chain, job=1, what="diff") == diff
    assert [server.output(chain, job=1, file=name) for name in ("dist/x", "deps/y")] == ["built\n"] * 2
    assert not (mur.folder / "ran").exists()
    assert "touch" not in server.error("mur_job_apply", run_id=hostile["run_id"])
    assert "b/h" in server.output(hostile["run_id"], job=0, what="diff")
    write(project, {"f": LINES.replace("9", "user")})
    for job in (0, 1):
        apply(server, {"run_id": chain, "job": job})
    assert (project / "f").read_text() == LINES.replace("9", "user").replace("1", "b")
    assert (project / "big").stat().st_size == 300000
    assert not (project / "gone").exists()
    assert apply(server, dead)["files"] == ["new"]
    assert git(project, "show", server.all_jobs(dead["run_id"])[0]["branch"] + ":new") == "dead"
    assert server.resume(branched["run_id"], job=0)["jobs"][0]["output"] == "n\n"
    assert (
        git(project, "show", f"{branched['branch']}:g", f"{branched['branch']}:f")
        == f"again\nagain\n{LINES[:-1]}"
    )
