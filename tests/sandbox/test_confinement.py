"""What a job cannot do. These also run in the guest."""

import os
import shlex
import socket
import sys
from threading import Thread

import pytest

from mur_mcp.process.kernel import cgroups_of
from tests.support.mur import Gate, new_marker, processes_with, trace, until

pytestmark = pytest.mark.needs("files", "network")


def python(code):
    return f"{shlex.quote(sys.executable)} -c {shlex.quote(code)}"


def succeeding(server, tasks, **options):
    return [
        tasks[job["job"]]
        for job in server.all_jobs(server.run(*tasks, **options)["run_id"])
        if job["state"] == "done"
    ]


def test_a_job_writes_only_its_own_folders_and_reads_no_secret(backend, mur, user):
    secrets = (
        ".ssh/id_ed25519",
        ".aws/credentials",
        ".netrc",
        ".config/gh/hosts.yml",
        ".cargo/credentials.toml",
        ".unknown/f",
    )
    user.write(dict.fromkeys((*secrets, ".cargo/bin/tool", "notes", "other/f"), "made up for this test"))
    server, home = mur.serve(), user.home
    server.pid = os.getpid()
    other = server.job("echo private > f; echo private > $HOME/.f")["folder"]
    allowed = [
        "touch a $HOME/.a $TMPDIR/a; mv a $TMPDIR/b",
        "echo > /dev/null; echo > /dev/stderr",
        f"cat {home}/.cargo/bin/tool",
    ]
    grantable = [
        *(f"cat {top}/{name}" for name in secrets for top in (home, "~")),
        f"cat {home}/notes ~/notes",
        f"touch {home}/other/outside",
        "touch ~/other/outside",
        f"ln -s {home}/other/f link; echo >> link",
    ]
    never = [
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
        f"ln {home}/.netrc hard",
        "echo >> ../trace.jsonl",
        f"kill -0 {server.pid}",
        f"kill -0 {server.fork_server().pid}",
        python(f"import resource; resource.prlimit({server.pid}, resource.RLIMIT_CORE, (0, 0))"),
        "grep -E '^(CapEff:.0*[1-9a-f]|NoNewPrivs:.0)' /proc/self/status",
    ]
    assert succeeding(server, allowed + grantable + never) == allowed
    assert not (home / ".a").exists()
    assert not (home / "other/outside").exists()
    granted = mur.shell(
        filesystem={"read": [f"~/{name}" for name in (*secrets, "notes")], "write": ["~/other"]}
    )
    assert succeeding(server, grantable, agent=granted) == grantable
    server.job(f"touch {mur.folder}/outside")
    assert not (mur.folder / "outside").exists()


@pytest.mark.needs("sandbox")
def test_under_namespaces_the_host_is_read_only_and_nothing_leads_around_a_mask(mur, user):
    user.write({"other/f": "", ".ssh/key": "secret"})
    (mur.project / "a/b").mkdir(parents=True)
    (mur.project / "a/b/key").write_text("secret")
    server = mur.serve()
    closed = mur.shell(
        network={"allow": ["*"], "unix_sockets": "own"},
        filesystem={"read": ["~/other"], "deny": [f"{mur.project}/a/b"]},
    )
    opened = mur.shell(
        "opened",
        network={"allow": ["*"], "unix_sockets": "own"},
        filesystem={"read": ["~/.ssh"], "write": ["~/other"]},
    )
    grantable = [
        "chmod 600 ~/other/f",
        "touch -d 2001-01-01 ~/other/f",
        "unshare -Urm sh -c 'mount -o remount,bind,rw ~/other; echo >> ~/other/f'",
        "unshare -Urm sh -c 'umount -l a/b; cat a/b/key'",
        "unshare -Urm sh -c 'mount --bind a $TMPDIR || mount --rbind a $TMPDIR; cat $TMPDIR/b/key'",
        "unshare -Urm sh -c 'umount -l ~; cat ~/.ssh/key'",
        f"cat /proc/[0-9]*/root{user.home}/.ssh/key /proc/1/fd/*/.ssh/key | grep secret",
        "mv a moved && mv moved a",
    ]
    never = [
        "ls /proc/1/fd/*",
        f"ls /run/user/{os.getuid()} || ls /run/systemd",
        "test -w /proc/sys/kernel/core_pattern",
        "unshare -Urpf --mount-proc test -w /proc/sys/kernel/core_pattern",
        "unshare -UrC true",
        f"test -e /proc/{os.getpid()}/comm && test {os.getpid()} -gt 100",
    ]
    assert succeeding(server, grantable + never, agent=closed, cwd=mur.project) == []
    assert succeeding(server, grantable, agent=opened, cwd=mur.project, max_concurrency=1) == grantable


@pytest.mark.needs("sandbox")
def test_a_projects_jobs_share_tmp_and_their_home_and_nothing_else(server, mur):
    (mur.folder / "shown").write_text("the host's\n")
    writes = "touch ~/.mine $TMPDIR/mine /dev/shm/mine /var/tmp/mine; ipcmk -Q"
    finds = "ls -A $TMPDIR /dev/shm | grep mine; ipcs -q | grep 0x"
    tasks = [
        f"echo changed >> {mur.folder}/shown; {writes}",
        f"cat {mur.folder}/shown /var/tmp/mine ~/.mine; ({finds}) 2>&-",
    ]
    jobs = server.all_jobs(server.run(*tasks, max_concurrency=1)["run_id"])
    assert jobs[1]["output"] == "the host's\nchanged\n"
    assert (mur.folder / "shown").read_text() == "the host's\n"
    other = server.job(f"cat {mur.folder}/shown", cwd=mur.project)
    assert other["output"] == "the host's\n", "another project has its own layer"


@pytest.mark.needs("sandbox")
def test_a_sealed_job_has_only_programs_its_folders_and_its_grants(mur, user):
    user.write({"other/f": "x", "data/f": "x", ".cargo/bin/tool": "x"})
    server, sealed = mur.serve(), mur.shell(containment="sealed", filesystem={"read": ["~/data"]})
    works = [
        "echo x > f && tar cf t f && whoami",
        "cat ~/data/f ~/.cargo/bin/tool",
        "touch /tmp/a ~/.a $TMPDIR/a",
        "perl -MPOSIX -e 1",
    ]
    absent = [
        f"test -e {path}"
        for path in ("/etc/shadow", "/etc/fstab", "/var/log", "~/.left", "~/other", mur.project)
    ]
    server.job("touch ~/.left")
    assert succeeding(server, absent) == absent
    assert succeeding(server, works + absent, agent=sealed) == works
    assert trace(server.job("true", agent=sealed), "session_start")[0]["containment_achieved"] == "sealed"
    assert trace(server.job("true"), "session_start")[0]["containment_achieved"] == "scoped"
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": "landlock"})
    assert "E-CAP-003" in server.error("parallel_jobs", jobs=[{"description": "ls"}], agent=sealed)
    assert trace(server.job("true"), "session_start")[0]["effective_grants"]["backend"] == "landlock"


@pytest.mark.needs("cgroup")
def test_a_job_cannot_change_or_leave_its_cgroup(backend, server, mur):
    gate, marker = Gate(mur.project), new_marker()
    script = (
        f"sleep {marker} & {gate.command}; d=$(cat folder); "
        "! echo max > $d/pids.max && ! echo $$ > $d/../cgroup.procs"
    )
    run_id = server.start(script, cwd=mur.project)
    with gate.reached():
        folders = cgroups_of(until(lambda: processes_with(marker))[0].pid)
        (mur.project / "folder").write_text(folders.get("pids") or folders[""])
    job = server.wait(run_id)["jobs"][0]
    assert job["state"] == "done"
    assert job["output"].count("Permission denied" if backend == "landlock" else "Read-only") == 2
    # clone3 could name another cgroup for the child; it must be absent, not merely given bad arguments.
    clone3 = (
        "import ctypes; c = ctypes.CDLL(None, use_errno=True); "
        "c.syscall(435, 0, 0); print(ctypes.get_errno())"
    )
    assert server.job(python(clone3))["output"] == "38\n"


def test_a_denial_names_the_key_that_grants_it(backend, user, server, mur):
    user.write({"extra/secret": "x"})
    extra = user.home / "extra"
    assert f'grants: {{"write": ["{extra}"]}}' in server.job(f"touch {extra}/a")["advice"]
    mur.configure(capsules={"shell": {"capabilities": {"filesystem": {"write": [str(extra)]}}}})
    assert server.job(f"touch {extra}/a; cat {extra}/secret")["output"] == "x"
    denying = mur.shell(filesystem={"deny": [f"{extra}/secret"]})
    assert server.job(f"cat {extra}/secret", agent=denying)["state"] == "failed"


def test_scope_read_only_and_allow_apply(backend, server, mur):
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
        succeeding(
            server,
            ["cp /bin/true t && ./t", f"cp /bin/true {mur.folder}/t && {mur.folder}/t"],
            agent=mur.shell(filesystem={"workdir_exec": False}),
        )
        == []
    )
    only_echo = mur.shell(shell={"allow": ["echo"]})
    assert server.job("echo a; touch $HOME", agent=only_echo)["output"] == "a; touch $HOME\n"
    assert server.error("parallel_jobs", jobs=[{"description": "ls"}], agent=only_echo).startswith(
        "not authorized:"
    )
    tasks = ["echo >> src/f", "mkdir absent"]
    absent = mur.shell(filesystem={"read_only": ["absent"]})
    assert succeeding(server, tasks, agent=absent, cwd=mur.project) == tasks[:1]


def test_the_network_is_open_only_when_granted(backend, server, mur):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(type=socket.SOCK_DGRAM) as echo:
        echo.bind(address := listener.getsockname())
        Thread(target=lambda: echo.sendto(*echo.recvfrom(1)), daemon=True).start()
        tasks = [
            python(f"import socket; socket.create_connection({address})"),
            python(
                f"import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.connect({address}); "
                "s.send(b'x'); s.recv(1)"
            ),
        ]
        assert succeeding(server, tasks) == tasks
        assert succeeding(server, tasks, agent="offline") == []
        assert "capabilities.network.allow" in server.job(tasks[0], agent="offline")["advice"]
        assert (
            succeeding(server, tasks, agent=mur.shell(network={"allow": [f"127.0.0.1:{address[1]}"]})) == []
        )
        assert ("W-SEC-003" in str(server.handle.get("warnings"))) == (backend == "landlock")
    own = python(
        "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())"
    )
    assert succeeding(server, [own], agent="offline") == [own] * (backend == "namespaces")


@pytest.mark.parametrize("place", ["tmp", "home"])
def test_the_hosts_unix_sockets_are_closed_or_said_to_be_open(backend, mur, tmp_path_factory, place):
    mur.env["HOME"] = str(home := tmp_path_factory.mktemp("h"))
    (folder := (home if place == "home" else tmp_path_factory.mktemp("s")) / "d").mkdir()
    server, path = mur.serve(), str(folder / "s")
    connect = python(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
    abstract = python(f"import socket; socket.socket(socket.AF_UNIX).connect({chr(0) + path!r})")
    with (
        socket.create_server(path, family=socket.AF_UNIX),
        socket.create_server(f"\0{path}", family=socket.AF_UNIX),
    ):
        both = [connect, abstract]
        assert succeeding(server, both, agent=mur.shell(network={"allow": ["*"]})) == []
        assert (
            succeeding(server, both, agent=mur.shell(network={"allow": ["*"], "unix_sockets": True})) == both
        )
        assert succeeding(server, [connect], agent=mur.shell(network={"unix_sockets": True})) == [connect]
        gaps = trace(server.job("true"), "session_start")[0]["effective_grants"]["not_enforced"]
        assert succeeding(server, both) == [connect] * ("systemd-run" in " ".join(gaps))
    own = (
        "import os, socket; p = os.environ['TMPDIR'] + '/s'; "
        "s = socket.create_server(p, family=1); socket.socket(1).connect(p)"
    )
    assert server.job(python(own))["state"] == "done"


def test_a_cwd_that_holds_the_home_does_not_open_it(backend, server, mur):
    mur.configure()
    tasks = ["touch project/a", "cat home/config.yaml", "mv home moved", "touch home/planted"]
    assert succeeding(server, tasks, cwd=mur.folder) == tasks[:1]
    assert "W-RUN-002" in server.handle["warnings"][0]


def test_the_usual_layout_has_everything_in_the_home_folder(backend, mur, user):
    user.write(
        {"code/app/f": "app", "code/other/f": "other", "dotfiles/tools/f": "tool", "dotfiles/ssh/key": "x"}
    )
    (user.home / ".pyenv").symlink_to("dotfiles/tools")
    (user.home / ".ssh").symlink_to("dotfiles/ssh")
    (mur.home / "config.yaml").rename(config := mur.folder / "config.yaml")
    mur.home = user.home / ".mur"
    mur.write("config.yaml", config.read_text())
    server, cwd = mur.serve(env={"MUR_HOME": str(mur.home)}), user.home / "code/app"
    works = ["touch a ~/code/app/b", "cat ~/.pyenv/f", "mkdir -p ~/.config/new && touch ~/.new"]
    fails = [
        "cat ../other/f",
        "touch ../other/a",
        "touch ~/code/a",
        "cat ~/dotfiles/ssh/key",
        f"cat {mur.home}/config.yaml",
    ]
    assert succeeding(server, works + fails, cwd=cwd) == works
    assert sorted(path.name for path in cwd.iterdir()) == ["a", "b", "f"]
    assert not (user.home / ".new").exists()
    assert server.job("touch a && ls")["output"] == "a\n"

    gate = Gate(cwd)
    run_id = server.start(f"{gate.command}; cat {user.home}/.later", cwd=cwd)
    with gate.reached():
        user.write({".later": "a login that is made while the job runs"})
    assert server.wait(run_id)["state"] == "failed"

    mur.configure(roots=[str(user.home)])
    tasks = ["touch code/a", "touch vanishes", "cat .later"]
    assert succeeding(server, tasks, cwd=user.home) == tasks[:1]
    assert (user.home / "code/a").exists()
