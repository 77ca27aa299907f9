"""However a job or its server ends, no process is left and no finished result is lost."""

import os
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.mur import (
    PATIENCE,
    REPOSITORY,
    Gate,
    cgroups_left_by,
    new_marker,
    processes_with,
    scopes_left_by,
    until,
)
from tests.support.wire import Wire

pytestmark = pytest.mark.large


def stubborn(marker, then="wait"):
    """Three sleeps: one in a session of its own, one that ignores TERM, one orphaned."""
    return (
        f"env -i setsid sleep {marker} & (trap '' TERM; "
        f"exec sleep {marker}) & (setsid sleep {marker} &); {then}"
    )


def all_started(marker):
    until(lambda: len(processes_with(marker)) == 3)


@pytest.mark.needs("cgroup")
@pytest.mark.parametrize("ending", ["exit", "cancel", "deadline"])
def test_no_process_outlives_its_job(backend, mur, ending):
    mur.configure(runs={"stop_grace": 0.1})
    server = mur.serve()
    marker, gate = new_marker(), Gate(mur.project)
    deadline = f"{PATIENCE}s" if ending == "deadline" else "10m"
    run_id = server.start(stubborn(marker, gate.command), cwd=mur.project, deadline=deadline)
    all_started(marker)
    if ending == "exit":
        gate.open()
    status = server.call("mur_job_cancel", run_id=run_id) if ending == "cancel" else server.wait(run_id)
    assert status.get("stop_reason") == {"cancel": "cancelled", "deadline": "deadline"}.get(ending)
    assert not processes_with(marker)
    assert status["jobs"][0].get("killed_leftovers") == (3 if ending == "exit" else None)
    assert not scopes_left_by(os.getpid(), "job-")


def test_traps_run_on_a_cancel_and_git_leaves_no_lock(backend, server, mur):
    mur.repository({"f": ""})
    marker = new_marker()
    commit = f"echo 1 > f; GIT_EDITOR='sleep {marker} #' git commit -a"
    background = f"(trap 'touch child; exit' TERM; sleep {marker} & wait)"
    run_id = server.start(f"trap 'echo tidied; exit' TERM; {background} & {commit} & wait", cwd=mur.project)
    until(lambda: len(processes_with(marker)) == 2)
    assert (mur.project / ".git/index.lock").exists()
    server.call("mur_job_cancel", run_id=run_id)
    assert not (mur.project / ".git/index.lock").exists()
    assert (mur.project / "child").exists()
    assert "tidied" in server.output(run_id)


def test_traps_run_when_the_server_leaves(mur):
    with Wire(mur.env) as wire:
        wire.start(
            [f"trap 'touch tidied' TERM; sleep {(marker := new_marker())} & wait"], cwd=str(mur.project)
        )
        until(lambda: processes_with(marker))
        wire.process.stdin.close()
        wire.process.wait()
    assert (mur.project / "tidied").exists()


@pytest.mark.needs("cgroup")
@pytest.mark.parametrize("ending", ["eof", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_its_server_and_a_new_one_resumes(mur, ending):
    marker = new_marker()
    with Wire(mur.env) as wire:
        tasks = ["echo kept | tee -a ran", f"test -e go || {{ {stubborn(marker)}; }}", "true"]
        run_id = wire.start(tasks, cwd=str(mur.project), max_concurrency=1)
        all_started(marker)
        wire.call("mur_job_status", run_id=run_id)
        wire.post("tools/call", name="mur_job_status", arguments={"run_id": run_id, "wait_seconds": 45})
        started = time.monotonic()
        wire.process.stdin.close() if ending == "eof" else wire.process.send_signal(ending)
        wire.process.wait()
        assert time.monotonic() - started < 0.4 * PATIENCE
    until(lambda: not processes_with(marker) and not cgroups_left_by(wire.process.pid), seconds=1)
    server = mur.serve()
    status = server.status(run_id)
    if ending == signal.SIGKILL:
        assert (status["state"], status["liveness"]) == ("running", "dead")
    else:
        assert (status["stop_reason"], status["counts"]) == ("server_exit", {"done": 1, "stopped": 2})
    assert server.output(run_id, job=0) == "kept\n"
    (mur.project / "go").touch()
    assert server.resume(run_id)["counts"] == {"done": 3}
    assert (mur.project / "ran").read_text() == "kept\n"


@pytest.mark.needs("cgroup")
@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_a_killed_fork_server_fails_its_jobs_and_is_replaced(server_process, how):
    run_id = server_process.start(stubborn(marker := new_marker()))
    all_started(marker)
    getattr(server_process.fork_server(), how)()
    assert "E-RUN-014" in server_process.wait(run_id)["jobs"][0]["error"]
    assert not processes_with(marker)
    until(lambda: not cgroups_left_by(server_process.pid))
    assert server_process.job("one two", agent="wordcount")["state"] == "done"
    assert server_process.job("echo again")["output"] == "again\n"
    assert server_process.call("mur_job_resume", run_id=run_id)["jobs"] == 1


def test_replaced_fork_servers_leave_no_descriptors(backend, mur):
    server = mur.serve_process()
    for _ in range(3):
        assert server.job("true")["state"] == "done"
        (fork_server := server.fork_server()).kill()
        until(lambda: not fork_server.is_running())
    assert server.job("true")["state"] == "done"
    # A server has about 20. Landlock's rules for one job take 200.
    until(lambda: psutil.Process(server.pid).num_fds() < 50)


@pytest.mark.needs("cgroup")
@pytest.mark.parametrize("already_running", [False, True])
def test_another_server_clears_up_when_both_were_killed(mur, already_running):
    other = already_running and mur.serve()
    with Wire(mur.env) as wire:
        run_id = wire.start([stubborn(marker := new_marker())])
        all_started(marker)
        both = [psutil.Process(wire.process.pid), *psutil.Process(wire.process.pid).children()]
        for send in ("suspend", "kill"):
            for process in both:
                getattr(process, send)()
    other.call("mur_job_cancel", run_id=run_id) if other else mur.serve()
    assert not processes_with(marker)
    until(lambda: not cgroups_left_by(wire.process.pid))


def test_liveness_reads_stalled_then_dead_then_abandoned(mur):
    mur.configure(runs={"heartbeat_interval_secs": 0.2 * PATIENCE, "abandon_after": "1h"})
    observer = mur.serve()
    with Wire(mur.env) as wire:
        run_id = wire.start(["sleep 600"])
        assert observer.status(run_id)["liveness"] == "alive"
        wire.process.send_signal(signal.SIGSTOP)
        until(lambda: observer.status(run_id)["liveness"] == "stalled")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(observer.wait, run_id)
            wire.process.kill()
            assert waiting.result(10)["liveness"] == "dead"
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store, store:
        store.execute("UPDATE servers SET pid = ?", [os.getpid()])
    assert observer.status(run_id)["liveness"] == "dead", "a reused pid must not revive it"
    mur.configure(runs={"abandon_after": 0.01})
    assert observer.status(run_id)["counts"] == {"abandoned": 1}
    assert observer.call("mur_job_cancel", run_id=run_id)["stop_reason"] == "cancelled"


def test_two_servers_share_one_store(mur):
    with ThreadPoolExecutor() as pool:
        servers = [mur.serve(), mur.serve()]
        runs = list(pool.map(lambda server: [server.start(*[f"echo {n}"] * 5) for n in range(10)], servers))
    for server, others in zip(servers, reversed(runs), strict=True):
        for n, run_id in enumerate(others):
            assert [job["output"] for job in server.wait(run_id)["jobs"]] == [f"{n}\n"] * 5
        long = next(other for other in servers if other is not server).start(
            f"sleep {(marker := new_marker())}"
        )
        until(lambda marker=marker: processes_with(marker))
        assert server.call("mur_job_cancel", run_id=long)["stop_reason"] == "cancelled"
        assert not processes_with(marker)


def test_old_runs_are_collected_but_not_live_ones(server, mur):
    old, live = server.job("mkdir -p a/b; chmod 500 a"), server.start("sleep 600")
    assert mur.cli("gc", "--json")["removed"] == 0
    assert mur.cli("gc", "--keep", "0", "--json")["removed"] == 1
    assert not Path(old["folder"]).exists()
    assert [run["run_id"] for run in server.call("mur_job_status")["runs"]] == [live]


def test_a_very_deep_tree_breaks_neither_its_job_nor_collection(server, mur):
    deep = "mkdir -p " + "d/" * 1500
    job = server.job(f"{deep}; cd $TMPDIR; {deep}", cwd=mur.repository({"f": ""}), isolation="worktree")
    assert (job["state"], job["diffstat"]) == ("done", "no changes")
    assert server.job(deep)["state"] == "done"
    mur.cli("discard", job["run_id"])
    assert mur.cli("gc", "--keep", "0", "--json")["removed"] == 2
    assert not list(mur.home.glob("mcp/runs/*"))


@pytest.mark.needs("sandbox")
def test_with_namespaces_and_no_cgroup_only_the_jobs_own_processes_are_leftovers(mur):
    mur.configure(host={"allow_no_cgroup": True, "sandbox": "namespaces"}, runs={"stop_grace": 600})
    program = [sys.executable, str(REPOSITORY / "tests/support/lesser_host.py"), "no-cgroup"]
    jobs = mur.serve_process(program=program).run("true", "sleep 600 &")["jobs"]
    assert [job.get("killed_leftovers") for job in jobs] == [None, 1]
