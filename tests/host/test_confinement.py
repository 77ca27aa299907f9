"""What a job cannot do. These also run in the guest."""

import shlex
import socket
import sys
from pathlib import Path

import pytest

from tests.support.mur import Gate

pytestmark = pytest.mark.needs("files", "network")


def python(code):
    return f"{shlex.quote(sys.executable)} -c {shlex.quote(code)}"


def succeeding(server, tasks, **options):
    return [
        tasks[job["job"]]
        for job in server.all_jobs(server.run(*tasks, **options)["run_id"])
        if job["state"] == "done"
    ]


def test_a_job_writes_only_its_own_folders_and_reads_no_secret(mur):
    (user := mur.folder / "user").mkdir()
    for name in (
        ".ssh/id_ed25519",
        ".aws/credentials",
        ".netrc",
        ".config/gh/hosts.yml",
        ".cargo/credentials.toml",
        ".cargo/bin/tool",
        "notes",
    ):
        (user / name).parent.mkdir(parents=True, exist_ok=True)
        (user / name).write_text("made up for this test")
    mur.configure()
    server = mur.serve_process(env={"HOME": str(user)})
    other = server.job("echo private > f")["folder"]
    allowed = [
        "touch a $HOME/a $TMPDIR/a; mv a $TMPDIR/b",
        "echo > /dev/null; echo > /dev/stderr",
        f"cat {user}/notes {user}/.cargo/bin/tool",
    ]
    denied = [
        *(
            f"cat {user}/{name}"
            for name in (
                ".ssh/id_ed25519",
                ".aws/credentials",
                ".netrc",
                ".config/gh/hosts.yml",
                ".cargo/credentials.toml",
            )
        ),
        *(
            f"cat {path}"
            for path in (
                f"{mur.home}/config.yaml",
                f"{other}/work/f",
                f"{other}/out/result.txt",
                f"/proc/{server.pid}/environ",
            )
        ),
        f"ls {mur.home}/mcp/runs",
        f"touch {mur.folder}/outside",
        f"ln -s {user}/notes link; echo >> link",
        f"ln {user}/.netrc hard",
        "echo >> ../trace.jsonl",
        f"kill -0 {server.pid}",
        "kill -0 $PPID",
        python(f"import resource; resource.prlimit({server.pid}, resource.RLIMIT_CORE, (0, 0))"),
        "grep -E '^(CapEff:.0*[1-9a-f]|NoNewPrivs:.0)' /proc/self/status",
    ]
    assert succeeding(server, allowed + denied) == allowed


@pytest.mark.needs("cgroup")
def test_a_job_cannot_change_or_leave_its_cgroup(server, mur):
    from mur_mcp.host.mounts import cgroups_of

    gate = Gate(mur.project)
    script = (
        f"echo $$ > pid; {gate.command}; d=$(cat folder); "
        "! echo max > $d/pids.max && ! echo $$ > $d/../cgroup.procs"
    )
    run_id = server.start(script, cwd=mur.project)
    with gate.reached():
        folders = cgroups_of(int((mur.project / "pid").read_text()))
        (mur.project / "folder").write_text(folders.get("pids") or folders[""])
    job = server.wait(run_id)["jobs"][0]
    assert job["state"] == "done" and job["output"].count("Permission denied") == 2
    # clone3 could name another cgroup for the child; it must be absent, not merely given bad arguments.
    clone3 = (
        "import ctypes; c = ctypes.CDLL(None, use_errno=True); "
        "c.syscall(435, 0, 0); print(ctypes.get_errno())"
    )
    assert server.job(python(clone3))["output"] == "38\n"


def test_a_denial_names_the_key_that_grants_it(server, mur):
    (extra := mur.folder / "extra").mkdir()
    (extra / "secret").write_text("x")
    assert "capabilities.filesystem.write" in server.job(f"touch {extra}/a")["advice"]
    mur.configure(capsules={"shell": {"capabilities": {"filesystem": {"write": [str(extra)]}}}})
    assert server.job(f"touch {extra}/a")["state"] == "done"
    assert (
        server.job(f"cat {extra}/secret", agent=mur.shell(filesystem={"deny": [f"{extra}/secret"]}))["state"]
        == "failed"
    )


def test_scope_read_only_and_allow_apply(server, mur):
    for name in ("src", "tests"):
        (mur.project / name).mkdir()
        (mur.project / name / "f").write_text(name)
    tasks = ["cat f && touch new", "cat ../tests/f", "touch ../new"]
    assert (
        succeeding(server, tasks, agent=mur.shell(filesystem={"scope": "src"}), cwd=mur.project) == tasks[:1]
    )
    tasks = ["cat tests/f && echo >> src/f", "echo >> tests/f", "rm tests/f", "mv tests moved"]
    assert (
        succeeding(server, tasks, agent=mur.shell(filesystem={"read_only": ["tests"]}), cwd=mur.project)
        == tasks[:1]
    )
    tasks = ["cat src/f && touch $TMPDIR/a", "echo >> src/f", "touch new"]
    assert (
        succeeding(server, tasks, agent=mur.shell(filesystem={"read_only": True}), cwd=mur.project)
        == tasks[:1]
    )
    assert (
        succeeding(server, ["cp /bin/true t && ./t"], agent=mur.shell(filesystem={"workdir_exec": False}))
        == []
    )
    only_echo = mur.shell(shell={"allow": ["echo"]})
    assert server.job("echo a; touch $HOME", agent=only_echo)["output"] == "a; touch $HOME\n"
    assert server.error("parallel_jobs", jobs=[{"description": "ls"}], agent=only_echo).startswith(
        "not authorized:"
    )
    assert "E-CAP-003" in server.error(
        "parallel_jobs", jobs=[{"description": "ls"}], agent=mur.shell(containment="sealed")
    )


def test_the_network_is_open_only_when_granted(server, mur):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        tasks = [
            python(f"import socket; socket.create_connection({address})"),
            python(f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {address})"),
        ]
        assert succeeding(server, tasks) == tasks
        assert succeeding(server, tasks, agent="offline") == []
        assert "capabilities.network.allow" in server.job(tasks[0], agent="offline")["advice"]
        assert (
            succeeding(server, tasks, agent=mur.shell(network={"allow": [f"127.0.0.1:{address[1]}"]})) == []
        )
        assert "W-SEC-003" in server.handle["warnings"][-1]


def test_the_hosts_unix_sockets_are_closed_or_said_to_be_open(server, mur, tmp_path_factory):
    path = str(Path(tmp_path_factory.mktemp("s"), "s"))
    connect = python(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
    with socket.create_server(path, family=socket.AF_UNIX):
        assert succeeding(server, [connect], agent=mur.shell(network={"allow": ["*"]})) == []
        assert succeeding(server, [connect], agent=mur.shell(network={"unix_sockets": True})) == [connect]
        admitted = "systemd-run" in " ".join(
            mur.cli("run", "shell", "--explain-scope", "--json")["not_enforced"]
        )
        assert bool(succeeding(server, [connect])) == admitted
    own = (
        "import os, socket; p = os.environ['TMPDIR'] + '/s'; "
        "s = socket.create_server(p, family=1); socket.socket(1).connect(p)"
    )
    assert server.job(python(own))["state"] == "done"


def test_a_cwd_that_holds_the_home_does_not_open_it(server, mur):
    mur.configure()
    tasks = ["touch project/a", "cat home/config.yaml", "mv home moved", "touch home/planted"]
    assert (
        succeeding(server, tasks, cwd=mur.folder) == tasks[:1] and "W-RUN-002" in server.handle["warnings"][0]
    )
