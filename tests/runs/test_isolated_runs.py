"""Isolated jobs in a run: following one another, being applied, and being collected."""

import pytest

from tests.support.mur import until


def test_a_follower_tests_its_leaders_changes_and_they_are_applied(server, mur):
    (mur.project / "f").write_text("0\n")
    status = server.run(
        {"name": "edit", "description": "echo $(($(cat f) + 1)) > f"},
        {"name": "serve", "description": "echo up; sleep 600", "ready": "output:up", "after": ["edit"]},
        {"name": "test", "description": "cat f; test $(cat f) = 2", "after": ["serve"]},
        cwd=mur.project,
        isolation="copy",
    )
    run_id = status["run_id"]
    assert (status["jobs"][0]["name"], status["jobs"][0]["output"]) == ("test", "1\n")
    server.resume(run_id, job="edit")
    assert server.resume(run_id, failed=True)["state"] == "done"
    assert (mur.project / "f").read_text() == "0\n"
    assert "pass job" in server.error("mur_job_apply", run_id=run_id)
    assert server.call("mur_job_apply", run_id=run_id, job="edit")["files"] == ["f"]
    assert (mur.project / "f").read_text() == "2\n"
    assert mur.cli("apply", run_id, "--job", "0", "--json")["already_applied"] == 1


def test_apply_refuses_work_that_is_unfinished_empty_or_outside_the_roots(server, mur):
    assert "no changes on record" in server.error("mur_job_apply", run_id=server.job("true")["run_id"])
    run_id = server.start("touch new; echo up; sleep 600", cwd=mur.project, isolation="copy")
    server.output(run_id, offset=0, wait_seconds=45)
    assert "still at work" in server.error("mur_job_apply", run_id=run_id)
    server.call("mur_job_cancel", run_id=run_id)
    mur.configure(roots=[str(mur.folder / "other")])
    assert "outside `roots`" in server.error("mur_job_apply", run_id=run_id)
    mur.configure(roots=[str(mur.project)])
    assert "it is stopped" in server.call("mur_job_apply", run_id=run_id)["warnings"][-1]
    assert (mur.project / "new").exists()


def test_a_fleets_changes_are_read_and_applied_with_no_job(server, mur):
    fleet = mur.fleet(members=["shell"])
    status = server.call(
        "fleet_run",
        fleet=fleet,
        goal="echo made > f",
        cwd=str(mur.project),
        isolation="copy",
        wait_seconds=45,
    )
    assert server.output(status["run_id"], file="f") == "made\n"
    server.call("mur_job_apply", run_id=status["run_id"])
    assert (mur.project / "f").read_text() == "made\n"


def test_gc_spares_work_that_cannot_be_saved_until_it_can(server, mur):
    mur.repository({"f": ""})
    mur.git("branch", "mur-mcp")
    job = server.job("echo only copy > f", cwd=mur.project, isolation="worktree")
    assert job["state"] == "failed"
    assert f"kept run {job['run_id']}" in mur.cli("gc", "--keep", "0")
    assert server.output(job["run_id"], file="f") == "only copy\n"
    mur.git("branch", "-D", "mur-mcp")
    until(lambda: mur.cli("gc", "--keep", "0") and mur.git("branch", "--list", "mur-mcp/*"))
    assert mur.git("show", f"{mur.git('branch', '--list', 'mur-mcp/*')}:f") == "only copy"
    server.call("mur_job_apply", run_id=job["run_id"])
    assert mur.cli("gc", "--keep", "0", "--json")["removed"] == 1


def test_a_projects_jobs_share_what_they_write_to_tmp(server, mur):
    jobs = [{"name": "a", "description": "cd /tmp && echo passed on > $MUR_JOB_NAME-shared-by-a-run"}]
    status = server.run(*jobs, {"description": "cat /tmp/a-shared-by-a-run", "after": ["a"]})
    if "tmp_writes" not in server.all_jobs(status["run_id"])[0]:
        pytest.skip("this host gives jobs no layer over /tmp")
    assert status["jobs"][1]["output"] == "passed on\n"
    assert server.job("cat /tmp/a-shared-by-a-run")["state"] == "done"
    assert server.job("cat /tmp/a-shared-by-a-run", cwd=mur.project)["state"] == "failed"
