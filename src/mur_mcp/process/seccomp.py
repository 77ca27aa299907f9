"""System call filters, for what Landlock does not cover."""

import ctypes
import errno
import os
import socket
import struct
import threading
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
# The calls that the server may be asked to answer, by their numbers on x86_64 and, if it has them, aarch64.
METADATA = {
    "chmod": (90,),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92,),
    "fchown": (93, 55),
    "lchown": (94,),
    "fchownat": (260, 54),
    "utime": (132,),
    "utimes": (235,),
    "futimesat": (261,),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
PRIORITIES = {
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
}
_OTHERS = {
    "connect": (42, 203),
    "rmdir": (84,),
    "unlinkat": (263, 35),
    "ioctl": (16, 29),
    "socketpair": (53, 199),
}
_COLUMN = int(os.uname().machine == "aarch64")
_NUMBERS = {name: row[_COLUMN] for name, row in (METADATA | PRIORITIES | _OTHERS).items() if row[_COLUMN:]}
name_of = {number: name for name, number in _NUMBERS.items()}.__getitem__
# setxattrat, removexattrat and file_setattr are new, so programs fall back from them.
_NEWEST_METADATA = (463, 466, 469)
# FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which is chattr, and FS_IOC_ENABLE_VERITY.
_METADATA_IOCTLS = (0x40086602, 0x401C5820, 0x40806685)
_REMOVE_FOLDER, _SET_FILTER, _NEW_LISTENER, _NO_NEW_PRIVS, _PIDFD_GETFD = 0x200, 1, 8, 38, 438
SECCOMP_CALL = (317, 277)[_COLUMN]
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
_ASK = struct.pack("HBBI", 0x06, 0, 0, 0x7FC00000)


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


@cache
def trapping(*names: str) -> bytes:
    """Hands these calls to the launch's handler. `rmdir` includes its form as `unlinkat`."""
    tests = [_when(_NUMBERS[name], _ASK) for name in names if name in _NUMBERS]
    if "rmdir" in names:
        removes_folder = _load(_ARGUMENTS + 16) + _when(_REMOVE_FOLDER, _ASK, _HAS_BIT) + _ALLOW
        tests.append(_when(_NUMBERS["unlinkat"], removes_folder))
    return b"".join([_load(_NUMBER), *tests, _ALLOW])


@cache
def for_guard(*, connections: bool) -> bytes:
    """Traps what Landlock does not see, and refuses the ways around the traps."""
    calls, absent = _calls(), _fail(errno.ENOSYS)
    assert calls
    flags = b"".join(_when(request, _fail(errno.EOPNOTSUPP)) for request in _METADATA_IOCTLS)
    tests = [_when(number, absent) for number in (_IO_URING_SETUP, *_NEWEST_METADATA)]
    tests.append(_when(_NUMBERS["ioctl"], _load(_ARGUMENTS + 8) + flags + _ALLOW))
    if connections:
        # A datagram names its address as it is sent. Streams and packets, types 1 and 5, lack this bit.
        datagram = _load(_ARGUMENTS + 8) + _when(socket.SOCK_DGRAM, _fail(errno.EACCES), _HAS_BIT)
        opening = _load(_ARGUMENTS) + _when(socket.AF_UNIX, datagram) + _ALLOW
        tests += [_when(number, opening) for number in (calls.socket, _NUMBERS["socketpair"])]
    return b"".join([_load(_NUMBER), *tests, trapping(*METADATA, *PRIORITIES, *["connect"] * connections)])


@cache
def can_trap() -> bool:
    """Not beneath another program that traps calls, nor where a child's memory may not be read."""
    libc, listeners = ctypes.CDLL(None), []

    def attempt() -> None:  # a filter stays with the thread that took it
        code = ctypes.create_string_buffer(_ALLOW)
        libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0)
        program = struct.pack("HP", 1, ctypes.addressof(code))
        listeners.append(libc.syscall(SECCOMP_CALL, _SET_FILTER, _NEW_LISTENER, program))

    yama = "/proc/sys/kernel/yama/ptrace_scope"
    if not available() or (os.path.exists(yama) and int(kernel.read(yama)) > 1):
        return False
    (thread := threading.Thread(target=attempt)).start()
    thread.join()
    if listeners[0] >= 0:
        os.close(listeners[0])
    return bool(listeners[0] >= 0)


@cache
def can_trap_connections() -> bool:
    """That takes a copy of the job's socket, which Docker's own filter refuses."""
    if not can_trap():
        return False
    ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, -1, 0, 0)
    return ctypes.get_errno() == errno.EBADF
