"""Each host limit bites, and is named only on the kernel's evidence. These also run in the guest."""

import os
import re
import resource
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.mur import (
    PATIENCE,
    Gate,
    bootstrap_log,
    new_marker,
    processes_with,
    scopes_left_by,
    trace,
    until,
)
from tests.support.sandboxes import run, sandboxes

pytestmark = pytest.mark.needs("cgroup")

PYTHON = shlex.quote(sys.executable)
HOG = f"{PYTHON} -c 'bytearray(b\"x\") * (300 << 20)'"
STORM = f"{PYTHON} -c 'import os, time\nfor n in range(200):\n os.fork() or os._exit(time.sleep(60))'"


def limited(mur, **resources):
    return mur.shell(resources=resources)


def assert_named(server, job, field):
    assert job["resource_limit"] == field == trace(job, "shell")[-1]["resource_limit"]
    assert re.search(rf"^resource_limit: {field} — .+\. .+\.$", server.text, re.MULTILINE)


def kernel_value(gate_pid, v2_file, v1_controller, v1_file):
    from mur_mcp.process.kernel import cgroups_of

    folders = cgroups_of(gate_pid)
    file = Path(folders[v1_controller], v1_file) if v1_controller in folders else Path(folders[""], v2_file)
    return int(file.read_text())


def test_0_a_silent_manifest_gets_the_defaults(server, mur):
    gate, marker = Gate(mur.project), new_marker()
    run_id = server.start(f"sleep {marker} & {gate.command}", agent=mur.shell(), cwd=mur.project)
    with gate.reached():
        pid = until(lambda: processes_with(marker))[0].pid
        assert kernel_value(pid, "memory.max", "memory", "memory.limit_in_bytes") == 4 << 30
        assert kernel_value(pid, "pids.max", "pids", "pids.max") == 256
        limits = Path(f"/proc/{pid}/limits").read_text()
    for expected in (
        "open files +1024 +1024",
        "file size +4294967296 +4294967296",
        "core file size +0 +0",
        "address space +unlimited",
    ):
        assert re.search(f"Max {expected}", limits)
    grants = trace(server.wait(run_id)["jobs"][0], "session_start")[0]["effective_grants"]
    assert grants["io_max"]["declared_bytes_per_sec"] == 100 << 20


def test_1_open_files_is_hard_bites_in_the_teens_and_is_unnamed(server, mur):
    script = "ulimit -Sn; ulimit -Hn; ulimit -n 17 2>/dev/null || echo refused; "
    script += (
        f"{PYTHON} -S -c 'import os\nwhile True: print(os.dup(0))' 2>&1 | grep -x '[0-9]*' | tail -1; false"
    )
    job = server.job(script, agent=limited(mur, max_open_files=16))
    assert job["output"].split() == ["16", "16", "refused", "15"]
    assert "resource_limit" not in job


def test_2_a_fork_storm_is_held_and_named(server, mur):
    job = server.job(f"{STORM}; true", agent=limited(mur, cgroup_pids_max=20))
    assert job["state"] == "done", "naming a limit never changes the status"
    assert_named(server, job, "cgroup_pids_max")


def test_3_a_memory_hog_dies_alone(server, mur):
    gate = Gate(mur.project)
    neighbour = server.start(gate.command, cwd=mur.project)
    with gate.reached():
        job = server.job(HOG, agent=limited(mur, cgroup_memory_bytes="64MiB"))
        assert job["exit_code"] == 137
        assert_named(server, job, "cgroup_memory_bytes")
    assert server.wait(neighbour)["state"] == "done"
    assert "resource_limit" not in server.job("kill -9 $$")


def test_3_the_shared_ceiling_binds_and_is_not_blamed_on_the_job(mur):
    mur.configure(host={"memory_ceiling_bytes": "64MiB"})
    job = mur.serve().job(HOG)
    assert job["exit_code"] == 137
    assert "resource_limit" not in job
    assert "memory_ceiling_bytes" in job["advice"]


def test_4_a_cpu_hog_is_named_unless_it_ignores_the_signal(server, mur):
    capsule = limited(mur, cpu_seconds=1)
    job = server.job("while :; do :; done", agent=capsule)
    assert job["exit_code"] == 152
    assert_named(server, job, "cpu_seconds")
    deaf = server.job("trap '' XCPU; while :; do :; done", agent=capsule)
    assert deaf["exit_code"] == 137
    assert "resource_limit" not in deaf
    assert "resource_limit" not in server.job("exit 152"), "no CPU limit is set there"


def test_5_dd_dies_at_the_file_size(server, mur):
    capsule = limited(mur, max_file_size_bytes="1MiB")
    for after in ("", "; exit $?"):
        job = server.job(f"dd if=/dev/zero of=big bs=1M count=3{after}", agent=capsule)
        assert job["exit_code"] == 153
        assert Path(job["folder"], "work/big").stat().st_size == 1 << 20
        assert_named(server, job, "max_file_size_bytes")


def test_6_many_small_files_end_the_job(mur):
    mur.configure(host={"workdir_check_interval_secs": 0.2})
    server, capsule = mur.serve(), limited(mur, workdir_max_bytes="1MiB")
    job = server.job(
        "for n in $(seq 150); do for d in . $HOME $TMPDIR; do echo > $d/$n; done; done; sleep 600",
        agent=capsule,
    )
    assert re.search(r"E-RUN-013.* hold [0-9]{7} bytes.* of 1048576", job["error"])
    assert all(f"  {name} {job['folder']}/{name}: " in bootstrap_log(job) for name in ("work", "home", "tmp"))
    (mur.project / "old").write_bytes(bytes(5 << 20))
    assert server.job("sleep 0.6", agent=capsule, cwd=mur.project)["state"] == "done", (
        "a cwd counts by growth"
    )


@pytest.mark.needs("cpu")
def test_8_cpu_percent_throttles(server, mur):
    spin = f"TIMEFORMAT=%P; time timeout {2 * min(PATIENCE, 3)} bash -c 'while :; do :; done'"
    assert 3 < float(server.job(spin, agent=limited(mur, cgroup_cpu_percent=10))["output"]) < 16


@pytest.mark.needs("io")
def test_8_io_max_throttles(server, mur):
    job = server.job(
        "dd if=/dev/zero of=f bs=256k count=16 oflag=direct",
        agent=limited(mur, cgroup_io_bytes_per_sec="2MiB"),
    )
    assert job["state"] == "done"
    assert trace(job, "shell")[0]["duration_ms"] > 1500
    assert trace(job, "session_start")[0]["effective_grants"]["io_max"] == {
        "declared_bytes_per_sec": 2 << 20,
        "status": "enforced",
    }


def test_8_io_max_on_tmpfs_is_unavailable_and_never_refuses(mur):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        env = {"MUR_HOME": f"{home}/not/yet"}
        io_max = mur.cli("run", "shell", "--explain-scope", "--json", env=env)["io_max"]
        assert io_max["status"] == "unavailable"
        assert re.search("tmpfs|not delegated", io_max["reason"])
        job = mur.cli("run", "shell", "--task", "true", "--json", env=env)["jobs"][0]
        assert job["state"] == "done"
        assert "W-SEC-021" in bootstrap_log(job)
    assert mur.cli("run", "wordcount", "--explain-scope", "--json")["io_max"]["status"] == "not-required"


def test_declared_memory_is_an_address_space_limit_and_excess_is_clamped(server, mur):
    job = server.job(f"ulimit -Hn; {HOG}", agent=limited(mur, memory_bytes="200MiB", max_open_files=2**40))
    assert "MemoryError" in job["output"]
    assert "resource_limit" not in job
    assert int(job["output"].split()[0]) == resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def test_6_what_a_job_writes_at_once_in_a_cwd_counts_as_growth(mur):
    mur.configure(host={"workdir_check_interval_secs": 0.2})
    job = mur.serve().job(
        "printf '%2000000s' > new; sleep 600", agent=limited(mur, workdir_max_bytes="1MiB"), cwd=mur.project
    )
    assert "E-RUN-013" in job["error"]
    assert "(growth)" in bootstrap_log(job)


def test_guests_memory_is_taken_off_the_ceiling_of_the_process_jobs(mur):
    async def check():
        async with sandboxes(mur, "auto") as make:
            host = make.host
            host.settings = host.settings.model_copy(update={"memory_ceiling_bytes": 200 << 20})
            hog = "head -c 80M /dev/zero | tail >/dev/null"
            assert host.reserve_memory(150 << 20)
            assert not host.reserve_memory(51 << 20)
            async with make.open() as sandbox:
                assert (await run(sandbox, hog))[0] == 137
                host.release_memory(150 << 20)
                assert (await run(sandbox, hog))[0] == 0

    mur.portal.call(check)


def test_a_job_inherits_no_count_or_limit_from_the_one_before_it(server, mur):
    few = limited(mur, cgroup_pids_max=20)
    tasks = ["true", f"{STORM}; true", "true"]
    jobs = server.all_jobs(server.run(*tasks, agent=few, max_concurrency=1)["run_id"])
    assert [job.get("resource_limit") for job in jobs] == [None, "cgroup_pids_max", None]
    many = "for n in {1..30}; do sleep 0.2 & done; wait; ulimit -Hn"
    job = server.job(many)
    assert "resource_limit" not in job
    assert int(job["output"]) > 1024
    assert server.job("ulimit -Hn", agent=few)["output"] == "1024\n"

    assert not scopes_left_by(os.getpid(), "job-")


def test_6_first_writes_count_as_growth_where_no_record_can_be_made(mur):
    (tools := mur.folder / "no-git").mkdir()
    (tools / "git").symlink_to("/bin/false")
    mur.env["PATH"] = f"{tools}:{mur.env['PATH']}"
    mur.configure(host={"workdir_check_interval_secs": 0.5})
    capsule = limited(mur, workdir_max_bytes="1MiB")
    job = mur.serve().job("printf '%2000000s' > new; sleep 600", agent=capsule, cwd=mur.project)
    assert "E-RUN-013" in job["error"]
