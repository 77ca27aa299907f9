"""A store at fault gives a quick error that names the cause, and loses nothing."""

import os
import re
import shutil
import sqlite3
import stat
import subprocess
import time
from contextlib import closing

import pytest

from tests.support.mur import PROGRAM, Gate

ONE = [{"description": "true"}]


def test_a_newer_store_is_refused_and_left_alone(mur):
    mur.cli("run", "shell", "--task", "true")
    assert stat.S_IMODE((mur.home / "mcp").stat().st_mode) == 0o700
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store:
        assert store.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        store.execute("PRAGMA user_version = 99")
        assert "E-STO-001" in mur.serve().error("parallel_jobs", jobs=ONE)
        assert "upgrade mur-mcp" in mur.cli("status", code=2)
        assert store.execute("SELECT count(*) FROM runs").fetchone() == (1,)


def test_a_damaged_store_is_named_and_kept(mur):
    file = mur.write("mcp/store.sqlite3", "not a database" * 500)
    assert "E-STO-003" in mur.serve().error("parallel_jobs", jobs=ONE)
    assert file.read_text() == "not a database" * 500


def test_a_locked_store_refuses_new_work_and_keeps_results_for_later(server, mur):
    gate = Gate(mur.project)
    run_id = server.start(f"{gate.command}; echo late", cwd=mur.project)
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3", isolation_level=None)) as other:
        with gate.reached():
            other.execute("BEGIN EXCLUSIVE")
        started = time.monotonic()
        assert "E-STO-002" in server.error("parallel_jobs", jobs=ONE)
        assert time.monotonic() - started < 5
    assert server.wait(run_id)["jobs"][0]["output"] == "late\n"
    assert len(server.call("mur_job_status")["runs"]) == 1


def test_a_full_disk_is_named_and_loses_nothing(mur):
    # A small disk that only the server sees.
    script = 'mount -t tmpfs -o size=4m disk "$MUR_HOME" && cp -r "$0"/. "$MUR_HOME" && exec "$@"'
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, "mount", "-t", "tmpfs", "disk", mur.home]).returncode
    ):
        pytest.skip("a private mount is not allowed here")
    shutil.copytree(mur.home, mur.folder / "settings")
    server = mur.serve_process(program=[*private, "sh", "-c", script, str(mur.folder / "settings"), *PROGRAM])
    kept, job = server.job("echo kept"), server.job("head -c 9000000 /dev/zero")
    assert job["state"] == "failed" and "E-STO-004" in job["error"]
    assert re.search("E-STO-004.* is full", server.error("parallel_jobs", jobs=ONE))
    assert server.output(kept["run_id"]) == "kept\n"
