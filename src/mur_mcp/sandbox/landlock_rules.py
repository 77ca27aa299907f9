"""Landlock rulesets. Landlock only grants, so a path is kept out by granting its neighbours one by one."""

import ctypes
import errno
import os
import resource
import stat
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from mur_mcp.process import kernel
from mur_mcp.sandbox import access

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
_SHARE_OF_FILES = 8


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


class PathRules:
    """The rules for a policy in which the longest matching path decides."""

    def __init__(self, policy: Mapping[str, int]) -> None:
        self._held: list[tuple[int, bytes]] = []
        self._listed: dict[str, int] = {}
        self._made = time.monotonic()
        self._named = set(policy)
        self._paths = list(self._grants(policy))

    def hold_open(self) -> None:
        """Spares later rulesets the opening of each file, if the server has descriptors to spare."""
        if len(self._paths) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_FILES:
            for descriptor, rights in self._each_opened():
                self._held.append((kept := os.dup(descriptor), struct.pack("=Qi", rights, kept)))

    def entries(self) -> Iterator[bytes]:
        """Each is good until the next is asked for."""
        if self._held:
            return (entry for _, entry in self._held)
        return (struct.pack("=Qi", rights, descriptor) for descriptor, rights in self._each_opened())

    def __del__(self) -> None:
        for descriptor, _ in self._held:
            os.close(descriptor)

    def _each_opened(self) -> Iterator[tuple[int, int]]:
        for path, rights in self._paths:
            try:
                descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            except OSError as error:
                if (
                    error.errno == errno.EMFILE
                ):  # the job would fail later, with a denial that explains nothing
                    raise
                continue
            try:
                mode = os.fstat(descriptor).st_mode
                rights &= _handled() if stat.S_ISDIR(mode) else _handled() & _FOR_FILES
                written = rights & _WRITE_FILE and path in self._named
                diverted = written and os.readlink(f"/proc/self/fd/{descriptor}") != path
                if rights and not (diverted or stat.S_ISLNK(mode)):
                    yield descriptor, rights
            finally:
                os.close(descriptor)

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


def ruleset(rules: Sequence[PathRules], *, abstract_sockets: bool, handled: int = -1) -> int:
    """Returns its descriptor. It denies only the `handled` rights."""
    scopes = (_SCOPE_SIGNALS if handled == -1 else 0) | (0 if abstract_sockets else _SCOPE_ABSTRACT_SOCKETS)
    attributes = struct.pack("QQQ", _handled() & handled, 0, scopes if abi() >= SCOPES_ABI else 0)
    syscall = _syscall()
    descriptor: int = syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    try:
        for entry in (entry for part in rules for entry in part.entries()):
            # A rule that the kernel refuses is a grant withheld, so the result needs no check.
            syscall(_ADD_RULE, descriptor, 1, entry, 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
