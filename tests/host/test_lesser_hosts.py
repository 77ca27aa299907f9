"""Hosts with no cgroup, and hosts that are not Linux."""

import subprocess
import sys

import pytest

from tests.support.components import place, wat_tool
from tests.support.mur import REPOSITORY, bootstrap_log, new_marker, processes_with, until


def lacking(what):
    return [sys.executable, str(REPOSITORY / "tests/support/lesser_host.py"), what]


def test_7_without_a_cgroup_only_capsules_that_start_no_process_run(mur):
    mur.configure(host={})
    server = mur.serve_process(program=lacking("no-cgroup"))
    refusal = server.error("parallel_jobs", jobs=[{"description": "touch ran"}], cwd=str(mur.project))
    assert "E-RUN-012" in refusal and "allow_no_cgroup" in refusal
    assert not (mur.project / "ran").exists() and server.call("mur_job_status")["runs"] == []
    assert server.job("one two", agent="wordcount")["state"] == "done"
    doctor = subprocess.run([*lacking("no-cgroup"), "doctor"], env=mur.env, capture_output=True, text=True)
    assert doctor.returncode == 1 and "✗ cgroup" in doctor.stdout and "fix: " in doctor.stdout


@pytest.mark.parametrize("what", ["no-cgroup", "not-linux"])
def test_9_rlimits_alone_are_used_and_said_so(mur, what):
    mur.configure(host={"allow_no_cgroup": what == "no-cgroup"})
    server, marker = mur.serve_process(program=lacking(what)), new_marker()
    job = server.job(
        "ulimit -Hn; ulimit -Hu; head -c 9999 /dev/zero > f",
        agent=mur.shell(resources={"max_file_size_bytes": 10}),
    )
    assert job["output"].split()[0] == "1024" and int(job["output"].split()[1]) > 128
    assert job["resource_limit"] == "max_file_size_bytes"
    for where in (" ".join(server.handle["warnings"]), bootstrap_log(job), server.log.read_text()):
        assert "W-SEC-010" in where
    if what == "not-linux":
        assert "no memory bound at all" in bootstrap_log(job) and "W-SEC-001" in bootstrap_log(job)
        floor = mur.shell("strict", containment="scoped")
        assert "E-CAP-003" in server.error("parallel_jobs", jobs=[{"description": "true"}], agent=floor)
    run_id = server.start(f"env -i setsid sleep {marker} & (setsid sleep {marker} &); wait")
    until(lambda: len(processes_with(marker)) == 2)
    server.call("mur_job_cancel", run_id=run_id)
    until(lambda: not processes_with(marker), seconds=2)
    server.start(f"sleep {marker} & wait")
    until(lambda: processes_with(marker))
    server.kill()
    until(lambda: not processes_with(marker), seconds=1)


def test_7_native_tools_sub_capsules_and_installs_need_a_cgroup_too(mur):
    mur.configure(host={})
    server = mur.serve_process(program=lacking("no-cgroup"))
    mur.write("capsules/native/bin/native", "")
    mur.capsule("native", runtime="tool", implementation="native")
    place(mur, "capsules/spawner", wat_tool(), capabilities={"spawn": {"allow": ["wordcount"]}})
    place(mur, "capsules/installer", wat_tool(), capabilities={"install": {"tool": ["acme/*"]}})
    for name in ("native", "spawner", "installer"):
        assert "E-RUN-012" in server.error("parallel_jobs", jobs=[{"description": "x"}], agent=name)
