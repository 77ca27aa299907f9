"""Ordinary input never ends in a fault of ours."""

import os

import pytest


def test_blank_optional_arguments_are_absent(server):
    blanks = dict.fromkeys(
        ("agent", "cwd", "isolation", "run_id", "deadline", "stuck", "cost_usd", "yes"), ""
    )
    handle = server.call("parallel_jobs", jobs=[{"description": "echo hi", "agent": "", "cwd": ""}], **blanks)
    assert server.wait(handle["run_id"])["state"] == "done"
    assert server.status(handle["run_id"], cursor="", wait_seconds="")["state"] == "done"
    assert server.output(handle["run_id"], job="", tail="", grep="", what="", offset="") == "hi\n"
    assert "is empty" in server.error("parallel_jobs", jobs=[{"description": ""}])
    assert "unknown argument" in server.error("mur_job_status", dedline="")


def test_jobs_as_a_deeply_nested_string(server):
    assert "E-ARG-001" in server.error("parallel_jobs", jobs="[" * 100_000)


@pytest.mark.parametrize("isolation", ["none", "worktree"])
def test_a_cwd_with_a_newline_works(server, mur, isolation):
    mur.project = mur.project.rename(mur.folder / "two\nlines")
    job = server.job("cat f", cwd=mur.repository({"f": "here"}), isolation=isolation)
    assert (job["state"], job["output"]) == ("done", "here")


def test_a_cwd_that_is_not_utf8_is_named(server, mur):
    (odd := mur.project / os.fsdecode(b"caf\xe9")).mkdir()
    (mur.project / "link").symlink_to(odd)
    jobs = [{"description": "true"}]
    assert "is not UTF-8" in server.error("parallel_jobs", jobs=jobs, cwd=str(mur.project / "link"))
    assert "is not UTF-8" in mur.cli("jobs", "true", "--cwd", odd, code=2)
