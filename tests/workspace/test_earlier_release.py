"""Worktrees as the first release left them: a checkout that is open, or a branch."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.projects import apply, commit_all, done, git, repository, write

LINES = "".join(f"{number}\n" for number in range(1, 10))


def as_first_released(mur, job, *, left_open):
    """Puts that release's record and files in place of the job's, with `f` edited and `d/new` added."""
    project, owner, branch = mur.project, Path(job["folder"]), job["branch"]
    for name in ("changes", "layers"):
        shutil.rmtree(owner / name, ignore_errors=True)
    (owner / "snapshot").unlink()
    git(project, "branch", "-D", branch)
    git(project, "clone", "-q", "--shared", ".", checkout := owner / "work")
    write(checkout, {"f": LINES.replace("1", "job"), "d/new": "new\n"})
    if left_open:
        (owner / "worktree.open").touch()
    else:
        git(commit_all(checkout), "push", "-q", "origin", f"HEAD:refs/heads/{branch}")
        shutil.rmtree(checkout)
    where = {"top": str(project), "common_dir": str(project / ".git"), "object_format": "sha1"}
    base = {"repository": where, "commit": git(project, "rev-parse", "HEAD")}
    record = json.dumps({"base": base, "branch": branch, "owner": str(owner)})
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store, store:
        store.execute(
            "INSERT INTO worktrees SELECT run, owner, job, ?, ? FROM workspaces", (left_open, record)
        )
        store.execute("DELETE FROM workspaces")


@pytest.fixture(params=[True, False], ids=["open", "saved"])
def job(server, mur, request):
    job = done(server, "echo again >> f", repository(mur.project, {"f": LINES}))
    as_first_released(mur, job, left_open=request.param)
    return job


def test_it_is_rescued_and_applied(server, mur, job):
    write(mur.project, {"f": LINES.replace("9", "user")})
    assert apply(server, job)["files"] == ["d/new", "f"]
    assert (mur.project / "f").read_text() == LINES.replace("9", "user").replace("1", "job")
    assert git(mur.project, "show", f"{job['branch']}:d/new") == "new"


def test_it_is_resumed_on_its_branch(server, mur, job):
    assert server.resume(job["run_id"], job=0)["jobs"][0]["branch"] == job["branch"]
    assert git(mur.project, "show", f"{job['branch']}:f") == LINES.replace("1", "job") + "again"
    assert git(mur.project, "rev-list", "--count", f"HEAD..{job['branch']}") == "2"
