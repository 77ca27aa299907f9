"""Runs mur-mcp as on a host that lacks something: `lesser_host.py WHAT ARGUMENTS`."""

import errno
import os
import select
import socket
import sys

from mur_mcp.cli.entry import main
from mur_mcp.process import kernel, seccomp
from mur_mcp.process.helper.fork_server import Linux

UNSHARE, MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}[os.uname().machine]


def refuse(call):
    """The kernel itself then refuses it, to this process and all that it starts."""
    Linux().filter_calls(seccomp._load(0) + seccomp._when(call, seccomp._fail(errno.EPERM)) + seccomp._ALLOW)


def no_cgroup():
    table = kernel.mounts
    kernel.mounts = lambda: [mount for mount in table() if not mount.type.startswith("cgroup")]


def docker():
    refuse(UNSHARE)


def ubuntu():
    """There a user namespace can be made, but nothing can be done in it."""
    refuse(MOUNT)
    read = kernel.read
    kernel.read = lambda path: "1\n" if path.endswith("apparmor_restrict_unprivileged_userns") else read(path)


def wsl():
    """With every folder on a Windows drive."""
    refuse(UNSHARE)
    system = os.uname()
    os.uname = lambda: os.uname_result((*system[:2], "6.6.87.2-microsoft-standard-WSL2", *system[3:]))
    kernel.mount_holding = lambda path: kernel.MountEntry("/", "/mnt/c", "9p", "C:", [])


def not_linux():
    kernel.LINUX = False
    kernel.read = kernel.write = kernel.mounts = None
    for name in ("O_PATH", "pipe2", "pidfd_open", "memfd_create", "eventfd", "sched_getaffinity", "splice"):
        vars(os).pop(name, None)
    vars(select).pop("epoll", None)
    sys.modules["selectors"].DefaultSelector = sys.modules["selectors"].PollSelector
    send_fds, full = socket.send_fds, iter([True, False] * 10_000)

    def send_fds_as_on_macos(*arguments):
        if next(full):
            raise OSError(errno.EMSGSIZE, "Message too long")
        return send_fds(*arguments)

    socket.send_fds = send_fds_as_on_macos


globals()[sys.argv.pop(1).replace("-", "_")]()
main()
