"""What only a real systemd, and a machine that may be harmed, can show."""

import os
import subprocess
from importlib.util import find_spec

import pytest

from tests.support.mur import PROGRAM, cgroups_left_by, scopes_left_by, trace, until

pytestmark = [
    pytest.mark.vm,
    pytest.mark.skipif(not os.environ.get("MUR_TEST_GUEST"), reason="run it with make test-vm"),
]


def cgroup_of(job):
    return trace(job, "session_start")[0]["effective_grants"]["cgroup"]


def test_the_route_to_a_scope_needs_no_set_up_and_no_session_variables(mur):
    assert os.getuid() == 1000
    assert "XDG_RUNTIME_DIR" not in mur.env
    server = mur.serve_process()
    job = server.job("cat /proc/self/cgroup")
    assert cgroup_of(job) == {"version": 2, "route": "pystemd" if find_spec("pystemd") else "systemd-run"}
    assert "user@1000.service" in job["output"]
    assert cgroups_left_by(server.pid)
    server.kill()
    until(lambda: not cgroups_left_by(server.pid))


def test_an_inherited_delegated_cgroup_is_used_without_a_manager(mur):
    hide_manager = (
        "import mur_mcp.sandbox.cgroups.systemd as s, os; s._bus_environment = lambda: "
        "os.stat('/none'); import mur_mcp.__main__"
    )
    delegated = [
        "systemd-run",
        "--user",
        "--scope",
        "--quiet",
        "-p",
        "Delegate=yes",
        PROGRAM[0],
        "-c",
        hide_manager,
    ]
    server = mur.serve_process(program=delegated, env={"XDG_RUNTIME_DIR": "/run/user/1000"})
    job = server.job(
        "head -c 200M /dev/zero | tail", agent=mur.shell(resources={"cgroup_memory_bytes": "32MiB"})
    )
    assert (cgroup_of(job)["route"], job["resource_limit"]) == ("inherited", "cgroup_memory_bytes")


def test_2_an_unbounded_fork_bomb_is_held_named_and_cleared(server_process, mur):
    job = server_process.job(
        "bomb() { bomb | bomb & }; bomb; read -t 8 <> <(:)",
        agent=mur.shell(resources={"cgroup_pids_max": 32}),
    )
    assert job["resource_limit"] == "cgroup_pids_max"
    assert not scopes_left_by(server_process.pid, "job-")
    assert server_process.job("true")["state"] == "done"


def test_the_way_out_through_systemd_is_closed(server, mur):
    escape = "XDG_RUNTIME_DIR=/run/user/1000 systemd-run --user --wait true"
    granted = mur.shell("granted", network={"unix_sockets": True}, filesystem={"read": ["/run/user/1000"]})
    for capsule in ("shell", granted):
        assert server.job(escape, agent=capsule)["state"] == "failed"
    mur.configure(host={"sandbox": "landlock"})
    for capsule in ("offline", mur.shell(network={"allow": ["*"]}), "shell", granted):
        assert server.job(escape, agent=capsule)["state"] == "failed"
    assert "a job cannot reach the systemd user manager, and still has its own sockets" in mur.cli("doctor")
    assert subprocess.run(escape, shell=True).returncode == 0
