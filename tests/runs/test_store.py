"""A store at fault gives a quick error that names the cause, and loses nothing."""

import os
import re
import shutil
import socket
import sqlite3
import stat
import subprocess
import time
from contextlib import closing

import anyio
import pytest

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.runs.supervisor import open_supervisor
from tests.support.mur import PROGRAM, Gate, new_marker, processes_with, until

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


def with_own_mounts(mur):
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, "mount", "-t", "tmpfs", "disk", mur.home]).returncode
    ):
        pytest.skip("a private mount is not allowed here")
    return private


def test_a_full_disk_is_named_and_loses_nothing(mur):
    # A small disk that only the server sees.
    script = 'mount -t tmpfs -o size=4m disk "$MUR_HOME" && cp -r "$0"/. "$MUR_HOME" && exec "$@"'
    private = with_own_mounts(mur)
    shutil.copytree(mur.home, mur.folder / "settings")
    server = mur.serve_process(program=[*private, "sh", "-c", script, str(mur.folder / "settings"), *PROGRAM])
    kept, job = server.job("echo kept"), server.job("head -c 9000000 /dev/zero")
    assert job["state"] == "failed"
    assert "E-STO-004" in job["error"]
    assert re.search("E-STO-004.* is full", server.error("parallel_jobs", jobs=ONE))
    assert server.output(kept["run_id"]) == "kept\n"


def test_a_read_only_disk_is_not_told_to_free_space(mur):
    mur.cli("run", "shell", "--task", "true")
    script = 'mount --bind "$MUR_HOME" "$MUR_HOME" && mount -o remount,bind,ro "$MUR_HOME" && exec "$@"'
    program = [*with_own_mounts(mur), "sh", "-c", script, "sh", *PROGRAM, "gc"]
    said = subprocess.run(program, env=mur.env, capture_output=True, text=True).stderr
    assert re.search("E-STO-004.*mount that disk writable", said), said


def test_an_owner_obeys_only_those_who_can_read_the_store_and_survives_an_unknown_command(server, mur):
    run_id = server.start("sleep 600")
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store:
        path, token, key = store.execute("SELECT bell, token, key FROM servers, runs").fetchone()

    def send(token, command):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(path)
            line.sendall(f"{token} {key} {command}\n".encode())
            return line.recv(1000).decode()

    for command in ('{"verb": "pause"}', "{not JSON"):
        assert "does not know the command" in send(token, command)
    cancel = '{"verb": "cancel", "caller": {"via": "cli"}}'
    assert send("guess", cancel) == ""
    assert server.status(run_id, wait_seconds=0.1)["state"] == "running"
    assert send(token, cancel) == "null\n"
    assert server.wait(run_id)["stop_reason"] == "cancelled"
    assert server.job("true")["state"] == "done"


def test_one_failed_statement_drops_no_other_write_and_is_not_called_damage(mur):
    async def write():
        async with open_supervisor(Home(mur.home), "cli") as supervisor:
            db, insert = supervisor.store._db, "INSERT INTO servers VALUES (?, 1, '', '', 0, 0, 0, '')"
            for name in "abbc":
                db.post(lambda connection, name=name: connection.execute(insert, [name]))
            with pytest.raises(MurError, match=r"refused a statement \(UNIQUE"):
                await db.write(lambda connection: connection.execute(insert, ["a"]))
            return [owner.id for owner in supervisor.store.owners()]

    assert anyio.run(write) == ["a", "b", "c"]


def test_a_server_whose_home_was_deleted_stops_its_runs_and_records_new_ones(server, mur):
    old = server.start(f"sleep {(marker := new_marker())}", "true", max_concurrency=1)
    until(lambda: processes_with(marker))
    subprocess.run(["rm", "-rf", mur.home], check=True)
    mur.configure()
    run_id = server.job("echo new")["run_id"]
    assert mur.cli("status", run_id, "--json")["jobs"][0]["output"] == "new\n"
    assert "no run recorded" in server.error("mur_job_status", run_id=old)
    until(lambda: not processes_with(marker))
    assert mur.cli("cancel", server.start("sleep 600"), "--json")["stop_reason"] == "cancelled"


@pytest.mark.large
def test_jobs_wait_their_turn_under_a_low_limit_of_open_files(mur):
    server = mur.serve_process(program=["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *PROGRAM])
    assert server.run(*["sleep 0.2"] * 200, max_concurrency=200)["counts"] == {"done": 200}
