"""Landlock rulesets. Landlock only grants, so a path is kept out by granting its neighbours one by one."""

import ctypes
import os
import stat
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from mur_mcp.host import kernel
from mur_mcp.host.sandbox import access

_CREATE_RULESET, _ADD_RULE = 444, 445

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _IOCTL_DEV, CONNECT = 1 << 6 | 1 << 11, 1 << 14, 1 << 15, 1 << 16
REFER = 1 << 13
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | CONNECT
_RIGHTS = {
    access.LIST: _LIST,
    access.READ_FILES: _READ_FILE,
    access.EXECUTE: _EXECUTE,
    access.CHANGE: (CONNECT - 1) & ~(_MAKE_DEVICES | _LIST | _READ_FILE | _EXECUTE),
}

# The ABI that brought each protection.
TRUNCATE_ABI, SCOPES_ABI, UNIX_ABI = 3, 6, 9
_RIGHTS_BY_ABI = {1: 13, 2: 14, TRUNCATE_ABI: 15, 5: 16, UNIX_ABI: 17}
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_FRESH_SECS = 10


@cache
def _syscall() -> Any:
    # PyDLL keeps the GIL: these calls take a microsecond, and there are hundreds for each job.
    return ctypes.PyDLL(None, use_errno=True).syscall


@cache
def abi() -> int:
    """0 without Landlock. ABI 1 counts as none: it forbids every move of a file between folders."""
    version: int = _syscall()(_CREATE_RULESET, None, ctypes.c_size_t(0), 1) if kernel.LINUX else 0
    return version if version > 1 else 0


@cache
def _handled() -> int:
    return (1 << max(count for version, count in _RIGHTS_BY_ABI.items() if version <= abi())) - 1


@cache
def rights_for(allowed: int) -> int:
    return sum(rights for bit, rights in _RIGHTS.items() if allowed & bit)


class OpenRules:
    """The rules for a policy in which the longest matching path decides. They hold their files open."""

    def __init__(self, policy: Mapping[str, int]) -> None:
        self.entries: list[bytes] = []
        self._descriptors: list[int] = []
        self._listed: dict[str, int] = {}
        self._made = time.monotonic()
        for path, rights in self._grants(policy):
            with suppress(OSError):
                self._descriptors.append(descriptor := os.open(path, os.O_PATH | os.O_NOFOLLOW))
                mode = os.fstat(descriptor).st_mode
                rights &= _handled() if stat.S_ISDIR(mode) else _handled() & _FOR_FILES
                diverted = (
                    rights & _WRITE_FILE
                    and path in policy
                    and os.readlink(f"/proc/self/fd/{descriptor}") != path
                )
                if rights and not (diverted or stat.S_ISLNK(mode)):
                    self.entries.append(struct.pack("=Qi", rights, descriptor))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    __del__ = close

    def fresh(self) -> bool:
        try:
            unchanged = all(os.stat(folder).st_mtime_ns == then for folder, then in self._listed.items())
        except OSError:
            return False
        return unchanged and time.monotonic() - self._made < _FRESH_SECS

    def _grants(self, policy: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        for path, rights in policy.items():
            prefix = path.rstrip("/") + "/"
            narrower = {
                inner: less for inner, less in policy.items() if rights & ~less and inner.startswith(prefix)
            }
            yield from self._around(path, rights, narrower)

    def _around(self, path: str, rights: int, narrower: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        common = rights
        for less in narrower.values():
            common &= less
        if common:
            yield path, common
        if not narrower:
            return
        with suppress(OSError):
            self._listed[path] = os.stat(path).st_mtime_ns
            for entry in list(os.scandir(path)):
                if entry.path not in narrower and not entry.is_symlink():
                    inside = {
                        inner: less for inner, less in narrower.items() if inner.startswith(entry.path + "/")
                    }
                    yield from self._around(entry.path, rights, inside)


def ruleset(rules: Sequence[OpenRules], *, abstract_sockets: bool, handled: int = -1) -> int:
    """Returns its descriptor. It denies only the `handled` rights."""
    scopes = (_SCOPE_SIGNALS if handled == -1 else 0) | (0 if abstract_sockets else _SCOPE_ABSTRACT_SOCKETS)
    attributes = struct.pack("QQQ", _handled() & handled, 0, scopes if abi() >= SCOPES_ABI else 0)
    syscall = _syscall()
    descriptor: int = syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    for part in rules:
        for entry in part.entries:
            # A rule that the kernel refuses is a grant withheld, so the result needs no check.
            syscall(_ADD_RULE, descriptor, 1, entry, 0)
    return descriptor
