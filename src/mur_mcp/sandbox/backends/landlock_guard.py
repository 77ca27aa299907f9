"""What Landlock does not see, done or refused by the server on a job's behalf.

That is a change to a file's mode, owner, times or attributes, a change to another process's priority and,
before ABI 9, a connection to a Unix socket.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mur_mcp.process import inspection, seccomp
from mur_mcp.process.traps import TrappedCall, checked, libc, process_of

_MOST_ADDRESS_BYTES, _MOST_ATTRIBUTE_BYTES, _HERE = 128, 1 << 16, -100


@dataclass(frozen=True)
class CallGuard:
    """Judges a file by where it really lies, once it is open, so that no link or swap can mislead it."""

    may_change: Callable[[str], bool]
    may_connect: Callable[[str], bool]
    hosts_abstract_sockets: bool

    def __call__(self, call: TrappedCall) -> int | None:
        if call.name == "connect":
            return self._connect(call)
        if call.name in seccomp.PRIORITIES:
            return _set_priority(call)
        path, follows, arguments = call.target()
        with _opened(call, path, follows) as (file, place):
            found = os.stat(file)
            # A pipe, or a file that no folder holds, is nobody else's.
            if place.startswith("/") and found.st_nlink and not self.may_change(place):
                return errno.EACCES
            if "time" in call.name:
                checked(libc.utimensat(_HERE, file.encode(), _times(call, arguments[0]), 0))
            elif stat.S_ISCHR(found.st_mode) and not place.startswith("/dev/pts/"):
                return errno.EPERM  # a job may write to /dev/null, but not take it from others
            else:
                _change(call, file, arguments)
        return 0

    def _connect(self, call: TrappedCall) -> int:
        if not 0 < (size := call.integer(2)) <= _MOST_ADDRESS_BYTES:
            return errno.EINVAL
        address = call.memory(call.arguments[1], size)
        family, name = int.from_bytes(address[:2], sys.byteorder), address[2:]
        if family == socket.AF_UNIX and name[:1] not in (b"", b"\0"):
            path = call.through_proc(os.fsdecode(name.partition(b"\0")[0]))
            with _opened(call, path, True) as (file, place):
                return (
                    _connect(call, address[:2] + file.encode()) if self.may_connect(place) else errno.EACCES
                )
        is_abstract = family == socket.AF_UNIX and name
        if is_abstract and not (
            self.hosts_abstract_sockets or inspection.holds_abstract(call.members(), name)
        ):
            return errno.ECONNREFUSED
        return _connect(call, address)


@contextmanager
def _opened(call: TrappedCall, path: str, follows: bool) -> Iterator[tuple[str, str]]:
    """A name that keeps leading to this very file, and the place where it lies."""
    descriptor = os.open(path, os.O_PATH | (0 if follows else os.O_NOFOLLOW))
    try:
        call.require_alive()
        yield (file := f"/proc/self/fd/{descriptor}"), os.readlink(file)
    finally:
        os.close(descriptor)


def _change(call: TrappedCall, file: str, arguments: tuple[int, ...]) -> None:
    if "chmod" in call.name:
        os.chmod(file, stat.S_IMODE(arguments[0] & 0xFFFF))
    elif "chown" in call.name:
        checked(libc.chown(file.encode(), ctypes.c_uint(arguments[0]), ctypes.c_uint(arguments[1])))
    elif "remove" in call.name:
        os.removexattr(file, call.text(arguments[0]))
    elif (size := arguments[2]) > _MOST_ATTRIBUTE_BYTES:
        raise OSError(errno.E2BIG, "the attribute is too large")
    else:
        value = call.memory(arguments[1], size) if size else b""
        os.setxattr(file, call.text(arguments[0]), value, arguments[3] & 3)


def _times(call: TrappedCall, address: int) -> bytes | None:
    """As utimensat takes them. The older calls give whole seconds, or microseconds."""
    if not address:
        return None
    given = call.memory(address, 32).ljust(32, b"\0")
    first, second, third, fourth = struct.unpack("4q", given)
    if call.name == "utime":
        return struct.pack("4q", first, 0, second, 0)
    return (
        given if call.name == "utimensat" else struct.pack("4q", first, second * 1000, third, fourth * 1000)
    )


def _connect(call: TrappedCall, address: bytes) -> int:
    with open(call.descriptor(call.integer(0)), "rb", buffering=0) as theirs:
        return checked(libc.connect(theirs.fileno(), address, len(address)))


def _set_priority(call: TrappedCall) -> int | None:
    """Its target is a number, which the job cannot change meanwhile, so the call itself may go on."""
    if call.name.startswith("sched_"):
        target = call.integer(0)
    elif call.integer(0) == (os.PRIO_PROCESS if call.name == "setpriority" else 1):
        target = call.integer(1)
    else:
        return errno.EPERM  # a whole group's or account's
    try:
        return None if not target or process_of(target) in call.members() else errno.EPERM
    except FileNotFoundError:
        return errno.ESRCH
