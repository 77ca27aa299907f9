"""System call filters, for what Landlock does not cover."""

import errno
import os
import socket
import struct
from functools import cache
from typing import Literal, NamedTuple

from mur_mcp.process import kernel


class _Calls(NamedTuple):
    architecture: int
    socket: int
    prlimit: int
    keyrings: tuple[int, ...]
    clone_and_unshare: tuple[int, int]


_CALLS = {
    "x86_64": _Calls(0xC000003E, 41, 302, (248, 249, 250), (56, 272)),
    "aarch64": _Calls(0xC00000B7, 198, 261, (217, 218, 219), (220, 97)),
}
_IO_URING_SETUP, _CLONE3, _X32 = 425, 435, 0x40000000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_EQUAL, _AT_LEAST, _HAS_BIT = 0x15, 0x35, 0x45
_NEW_CGROUP = 0x02000000


def _load(offset: int) -> bytes:
    return struct.pack("HBBI", 0x20, 0, 0, offset)


def _when(value: int, then: bytes, test: int = _EQUAL) -> bytes:
    return struct.pack("HBBI", test, 0, len(then) // 8, value) + then


def _unless(value: int, then: bytes) -> bytes:
    return struct.pack("HBBI", _EQUAL, len(then) // 8, 0, value) + then


def _fail(code: int) -> bytes:
    return struct.pack("HBBI", 0x06, 0, 0, 0x00050000 | code)


_ALLOW = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)


@cache
def _calls() -> _Calls | None:
    if not kernel.LINUX or "Seccomp:" not in kernel.read("/proc/self/status"):
        return None
    return _CALLS.get(os.uname().machine)


def available() -> bool:
    return _calls() is not None


def for_every_job() -> bytes:
    """Installed once, in the fork server."""
    if not (calls := _calls()):
        return b""
    absent, denied = _fail(errno.ENOSYS), _fail(errno.EPERM)
    sets_a_limit = b"".join(_load(_ARGUMENTS + 16 + half) + _unless(0, denied) for half in (0, 4))
    return b"".join(
        [
            # Another architecture's calls have other numbers, and would pass every test below.
            _load(_ARCHITECTURE) + _unless(calls.architecture, absent),
            _load(_NUMBER) + _when(_X32, absent, _AT_LEAST),
            # clone3 can place a child in another cgroup without opening a file. libc falls back to clone.
            _when(_CLONE3, absent),
            *(_when(number, denied) for number in calls.keyrings),
            # In a cgroup namespace, a job could mount its own cgroup and raise its limits.
            *(
                _when(number, _load(_ARGUMENTS) + _when(_NEW_CGROUP, denied, _HAS_BIT) + _ALLOW)
                for number in calls.clone_and_unshare
            ),
            # A job could otherwise lower the server's own rlimits.
            _when(calls.prlimit, _load(_ARGUMENTS) + _unless(0, sets_a_limit) + _ALLOW),
            _ALLOW,
        ]
    )


@cache
def for_sockets(families: Literal["all", "internet", "none"], *, unix: bool) -> bytes:
    """`internet` is for a private network, which some other families, such as vsock, would lead out of."""
    if not (calls := _calls()) or (families == "all" and unix):
        return b""
    denied = _fail(errno.EACCES)
    allowed = [socket.AF_NETLINK, *[socket.AF_INET, socket.AF_INET6] * (families == "internet")]
    opening = _load(_ARGUMENTS) + _when(socket.AF_UNIX, _ALLOW if unix else denied)
    opening += b"".join(_when(family, _ALLOW) for family in allowed) + (
        _ALLOW if families == "all" else denied
    )
    # io_uring opens sockets without the socket call.
    return (
        _load(_NUMBER) + _when(_IO_URING_SETUP, _fail(errno.ENOSYS)) + _when(calls.socket, opening) + _ALLOW
    )
