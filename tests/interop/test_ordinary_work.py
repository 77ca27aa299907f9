"""What works in a plain shell works as a job, on both back ends. The lane runs it as root and as a user."""

import getpass
import os
import shlex
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from tests.support import ordinary_work as work
from tests.support.mur import Mur

pytestmark = pytest.mark.interop

NAMES = [name for name, line in work.LINES.items() if line.as_root or os.getuid()]


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A repository behind an ssh server on loopback, and a key that opens it."""
    folder = tmp_path_factory.mktemp("ssh")
    for name in ("host", "key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    subprocess.run(["git", "init", "-q", "--bare", folder / "repository"], check=True)
    options = f"HostKey={folder}/host AuthorizedKeysFile={folder}/key.pub StrictModes=no PermitRootLogin=yes"
    sshd = ["/usr/sbin/sshd", "-i", "-f", "/dev/null", *(f"-o{option}" for option in options.split())]
    if not os.getuid():  # root's sshd wants a /run/sshd, which it gets in a mount namespace of its own
        sshd = [
            "unshare",
            "-m",
            "sh",
            "-c",
            f"mount -t tmpfs none /run && mkdir /run/sshd && exec {shlex.join(sshd)}",
        ]

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    subprocess.run(sshd, stdin=client, stdout=client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"ssh://{getpass.getuser()}@127.0.0.1:{listener.getsockname()[1]}{folder}/repository"
        yield url, (folder / "key").read_text()
        listener.shutdown(socket.SHUT_RDWR)


def home_with_key(home, remote):
    work.write_files(work.make_home(home), {".ssh/key": remote[1]})
    (home / ".ssh/key").chmod(0o600)
    return {"HOME": str(home), **work.toolchain_variables()}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, remote):
    """One for each back end."""
    mur = Mur(tmp_path_factory.mktemp("servers"))
    env, found = home_with_key(mur.folder / "user", remote), {}
    grant = {"shell": {"capabilities": {"filesystem": {"read": ["~/.ssh/key"]}}}}
    with mur.stack:
        for backend in ("namespaces", "landlock"):
            mur.home = mur.folder / backend
            mur.configure(host={"sandbox": backend, "allow_no_cgroup": True}, capsules=grant)
            found[backend] = mur.serve_process(env=env | {"MUR_HOME": str(mur.home)})
        yield found


@pytest.mark.parametrize("name", NAMES)
def test_it_works_in_a_plain_shell_and_as_a_job(name, servers, remote, tmp_path):
    line = work.LINES[name]
    env = home_with_key(tmp_path / "user", remote) | {"PATH": os.environ["PATH"]}
    env["BASH_FUNC_pyenv-rehash%%"] = "() { :; }"  # or the control would write in this account's pyenv
    control = work.in_a_plain_shell(
        work.prepared(line, REMOTE=remote[0]), work.make_project(tmp_path / "shell"), env
    )
    assert control.returncode == 0, control.stdout + control.stderr
    for backend, server in servers.items():
        job = server.job(work.prepared(line, REMOTE=remote[0]), cwd=work.make_project(tmp_path / backend))
        work.check_job(line, backend, job)


@pytest.mark.parametrize(
    "name", [name for name in NAMES if work.LINES[name].landlock_advice in ("/dev/ptmx", "[/proc]")]
)
def test_under_landlock_the_grant_that_is_named_lets_it_pass(name, mur):
    mur.configure(host={"sandbox": "landlock", "allow_no_cgroup": True})
    paths = ["/proc"] if name.startswith("chromium") else ["/dev/ptmx", "/dev/pts"]
    mur.configure(capsules={"shell": {"capabilities": {"filesystem": {"write": paths}}}})
    job = mur.serve().job(work.prepared(work.LINES[name]), cwd=work.make_project(mur.project))
    assert job["state"] == "done", job["output"]
