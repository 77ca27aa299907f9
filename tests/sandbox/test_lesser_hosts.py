"""Hosts with no cgroup or no namespaces, and hosts that are not Linux."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.components import place, wat_tool
from tests.support.mur import PROGRAM, REPOSITORY, bootstrap_log, new_marker, processes_with, trace, until

pytestmark = pytest.mark.large


def lacking(what):
    return [sys.executable, str(REPOSITORY / "tests/support/lesser_host.py"), what]


def test_7_without_a_cgroup_only_capsules_that_start_no_process_run(mur):
    mur.configure(host={})
    server = mur.serve_process(program=lacking("no-cgroup"))
    refusal = server.error("parallel_jobs", jobs=[{"description": "touch ran"}], cwd=str(mur.project))
    assert "E-RUN-012" in refusal
    assert "allow_no_cgroup" in refusal
    assert f"{mur.home}/config.yaml" in refusal
    assert not (mur.project / "ran").exists()
    assert server.call("mur_job_status")["runs"] == []
    assert server.job("one two", agent="wordcount")["state"] == "done"
    doctor = subprocess.run([*lacking("no-cgroup"), "doctor"], env=mur.env, capture_output=True, text=True)
    assert doctor.returncode == 1
    assert "✗ cgroup" in doctor.stdout
    assert "fix: " in doctor.stdout
    mur.write("config.yaml", re.search("`(host: .*)`", refusal)[1])
    assert server.job("true")["state"] == "done", "the advice works as it is shown, with no restart"


@pytest.mark.parametrize("what", ["no-cgroup", "not-linux"])
def test_9_rlimits_alone_are_used_and_said_so(mur, what):
    mur.configure(host={"allow_no_cgroup": what == "no-cgroup", "allow_unconfined": what == "not-linux"})
    server, marker = mur.serve_process(program=lacking(what)), new_marker()
    job = server.job(
        "ulimit -Hn; ulimit -Hu; head -c 9999 /dev/zero > f",
        agent=mur.shell(resources={"max_file_size_bytes": 10}),
    )
    assert job["output"].split()[0] == "1024"
    assert int(job["output"].split()[1]) > 128
    assert job["resource_limit"] == "max_file_size_bytes"
    for where in (" ".join(server.handle["warnings"]), bootstrap_log(job), server.log.read_text()):
        assert "W-SEC-010" in where
    if what == "not-linux":
        assert "no memory bound at all" in bootstrap_log(job)
        assert "W-SEC-001" in bootstrap_log(job)
        floor = mur.shell("strict", containment="scoped")
        assert "E-CAP-003" in server.error("parallel_jobs", jobs=[{"description": "true"}], agent=floor)
        assert trace(job, "session_start")[0]["effective_grants"]["io_max"]["status"] == "not-required"
        hog = f"{sys.executable} -c 'import time; x = bytes(range(256)) * 400_000; time.sleep(60)'"
        for line, field, bound in (
            (hog, "cgroup_memory_bytes", "50MiB"),
            ("sleep 60 & " * 9 + "wait", "cgroup_pids_max", 5),
        ):
            assert server.job(line, agent=mur.shell(resources={field: bound}))["resource_limit"] == field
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


def finding(mur, what, topic):
    doctor = subprocess.run([*lacking(what), "doctor", "--json"], env=mur.env, capture_output=True)
    return next(each for each in json.loads(doctor.stdout)["findings"] if each["topic"] == topic)


@pytest.mark.needs("files")
def test_where_namespaces_are_refused_landlock_confines_and_sealed_is_refused(mur):
    server = mur.serve_process(program=lacking("docker"))
    job = server.job(f"touch a && ! touch {mur.project}/a")
    assert job["state"] == "done"
    assert trace(job, "session_start")[0]["effective_grants"]["backend"] == "landlock"
    refusal = server.error(
        "parallel_jobs", jobs=[{"description": "ls"}], agent=mur.shell(containment="sealed")
    )
    assert re.search("E-CAP-003.*unshare: Operation not permitted.*mur-mcp doctor", refusal)
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "namespaces"})
    assert "host.sandbox is namespaces, which cannot" in server.error(
        "parallel_jobs", jobs=[{"description": "ls"}]
    )


@pytest.mark.needs("files")
def test_doctor_gives_ubuntu_its_profile_and_warns_of_a_windows_drive(mur):
    sandbox = finding(mur, "ubuntu", "sandbox")
    assert re.match("landlock, since .*: Operation not permitted.*cannot write in /tmp", sandbox["detail"])
    assert re.search("userns,.*apparmor_parser -r .*exposes more of the kernel", sandbox["fix"])
    assert "/mnt/c is a Windows drive" in finding(mur, "wsl", "windows drive")["detail"]


@pytest.mark.needs("files")
def test_landlock_works_with_few_descriptors_beside_a_crowded_folder(mur):
    for number in range(300):
        (mur.folder / str(number)).touch()
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "landlock"})
    server = mur.serve_process(program=["prlimit", "--nofile=256", *PROGRAM])
    assert server.run(*[f"cat {mur.folder}/{{0,299}}"] * 20, max_concurrency=20)["counts"] == {"done": 20}


def test_with_no_cgroup_a_user_has_room_for_a_browsers_threads_and_a_lower_bound_is_named(mur):
    """RLIMIT_NPROC does not bind root, so this runs as an ordinary user."""
    threads = "import _thread, time; [_thread.start_new_thread(time.sleep, (60,)) for _ in range(400)]"
    script = """
        cd && export MUR_HOME=$(mktemp -d -p "$HOME") && printf %s "$CONFIG" > "$MUR_HOME/config.yaml"
        exec "$@" jobs --json --agent shell "$LINE"
    """

    def job(**resources):
        config = {
            "host": {"allow_no_cgroup": True},
            "capsules": {"shell": {"capabilities": {"resources": resources}}},
        }
        env = mur.env | {
            "HOME": str(mur.folder),
            "CONFIG": json.dumps(config),
            "LINE": f"ulimit -s 256; {sys.executable} -c '{threads}'",
        }
        command = [
            sys.executable,
            REPOSITORY / "tests/support/as_user.py",
            "sh",
            "-c",
            script,
            "sh",
            *lacking("no-cgroup"),
        ]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["jobs"][0]

    assert job()["state"] == "done"
    refused = job(max_processes=50)
    assert refused["state"] == "failed"
    assert "capabilities.resources.max_processes raises that" in json.dumps(refused)
