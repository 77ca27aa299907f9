"""A job's ending is the one that really happened."""

import signal
import time

import psutil

from tests.support.components import BALLOON, lone_tool, wat_tool
from tests.support.mur import Gate


def test_a_job_that_finished_while_the_server_was_suspended_is_done(server_process, mur):
    server, gate = psutil.Process(server_process.pid), Gate(mur.project)
    tasks = [f"{gate.command}; echo once >> ran", "sleep 600"]
    run_id = server_process.start(*tasks, cwd=mur.project, deadline="3s")
    with gate.reached():
        assert server_process.status(run_id, wait_seconds=0.2)["counts"] == {"running": 2}
        server.send_signal(signal.SIGSTOP)
    time.sleep(3)  # the deadline must pass
    server.send_signal(signal.SIGCONT)
    server_process.wait(run_id)
    assert [job["state"] for job in server_process.all_jobs(run_id)] == ["done", "stopped"]
    assert server_process.call("mur_job_resume", run_id=run_id)["jobs"] == 1
    assert (mur.project / "ran").read_text() == "once\n"


def test_guests_count_against_the_memory_ceiling(mur):
    mur.configure(host={"memory_ceiling_bytes": "32MiB", "allow_no_cgroup": True})
    server = mur.serve()
    large = lone_tool(mur, "large", wat_tool(BALLOON), memory_bytes="64MiB")
    assert "raise host.memory_ceiling_bytes" in server.job("x", agent=large)["error"]
    # Its memory came back, so this one gets as far as its own limit.
    small = lone_tool(mur, "small", wat_tool(BALLOON), memory_bytes="24MiB")
    assert "memory_bytes is 25165824" in server.job("x", agent=small)["error"]
