"""Landlock rulesets. Landlock only grants, so a path is kept out by granting its neighbours one by one."""

import ctypes
import errno
import operator
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from itertools import islice

from mur_mcp.process import kernel
from mur_mcp.sandbox import policy
from mur_mcp.sandbox.tool_settings import stamp

# Rights, and a descriptor of the file or folder at which they hold.
Grant = tuple[int, int]

_CREATE_RULESET, _ADD_RULE = 444, 445

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST = 1, 2, 4, 8
_MAKE_DEVICES, _TRUNCATE, _IOCTL_DEV, CONNECT = 1 << 6 | 1 << 11, 1 << 14, 1 << 15, 1 << 16
REFER = 1 << 13
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | CONNECT
_RIGHTS = {
    policy.LIST: _LIST,
    policy.READ_FILES: _READ_FILE,
    policy.EXECUTE: _EXECUTE,
    policy.CHANGE: (CONNECT - 1) & ~(_MAKE_DEVICES | _LIST | _READ_FILE | _EXECUTE),
}

# The ABI that brought each protection.
TRUNCATE_ABI, SCOPES_ABI, UNIX_ABI = 3, 6, 9
_RIGHTS_BY_ABI = {1: 13, 2: 14, TRUNCATE_ABI: 15, 5: 16, UNIX_ABI: 17}
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
# PyDLL keeps the GIL: these calls take a microsecond, and there are hundreds for each job.
_syscall = ctypes.PyDLL(None, use_errno=True).syscall


@cache
def abi() -> int:
    """0 without Landlock. ABI 1 counts as none: it forbids every move of a file between folders."""
    version: int = _syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1) if kernel.LINUX else 0
    return version if version > 1 else 0


@cache
def _handled() -> int:
    return (1 << max(count for version, count in _RIGHTS_BY_ABI.items() if version <= abi())) - 1


@cache
def rights_for(allowed: int) -> int:
    return sum(rights for bit, rights in _RIGHTS.items() if allowed & bit)


class HeldRules:
    """Rules that many rulesets share, as open descriptors, since finding and opening their paths is the cost.

    With more than `most` of them, none is held and `grants` finds them afresh.
    """

    def __init__(self, rules: Mapping[str, int], most: int) -> None:
        self._rules, self._listed = rules, dict[str, object]()
        held = [(rights, os.dup(file)) for rights, file in islice(grants(rules, self._listed), most + 1)]
        self._held: list[Grant] | None = held
        if len(held) > most:
            self.close()

    def is_current(self) -> bool:
        return all(stamp(folder) == then for folder, then in self._listed.items())

    def grants(self) -> Iterable[Grant]:
        return grants(self._rules) if self._held is None else self._held

    def close(self) -> None:
        for _, file in self._held or ():
            os.close(file)
        self._held = None


def ruleset(granted: Iterable[Grant], *, abstract_sockets: bool, handled: int = -1) -> int:
    """Returns its descriptor. It denies the `handled` rights, but for those that are `granted`."""
    scopes = (_SCOPE_SIGNALS if handled == -1 else 0) | (0 if abstract_sockets else _SCOPE_ABSTRACT_SOCKETS)
    attributes = struct.pack("QQQ", _handled() & handled, 0, scopes if abi() >= SCOPES_ABI else 0)
    descriptor: int = _syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    try:
        for rights, file in granted:
            # A rule that the kernel refuses is a grant withheld, so the result needs no check.
            _syscall(_ADD_RULE, descriptor, 1, struct.pack("=Qi", rights, file), 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def grants(rules: Mapping[str, int], listed: dict[str, object] | None = None) -> Iterator[Grant]:
    """`rules` maps paths to Landlock's rights, and the longest decides. Each descriptor lasts until the next.

    `listed` takes the stamp of each folder whose entries had to be granted one by one.
    """
    for top, rights in rules.items():
        for path, granted in _around(top, rights, rules, {} if listed is None else listed):
            yield from _opened(path, granted, named=path == top)


def _around(
    path: str, rights: int, rules: Mapping[str, int], listed: dict[str, object]
) -> Iterator[tuple[str, int]]:
    """The grants that give these rights throughout `path`, but not where a longer rule gives fewer."""
    prefix = path.rstrip("/") + "/"
    narrower = {inner: less for inner, less in rules.items() if rights & ~less and inner.startswith(prefix)}
    if common := reduce(operator.and_, narrower.values(), rights):
        yield path, common
    if narrower:
        listed[path] = stamp(path)
        for entry in policy.entries_of(path):
            if entry.path not in narrower and not entry.is_symlink():
                yield from _around(entry.path, rights, narrower, listed)


def _opened(path: str, rights: int, *, named: bool) -> Iterator[Grant]:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError as error:
        # Out of descriptors, the job would fail later, with a denial that explains nothing.
        if error.errno == errno.EMFILE:
            raise
        return
    try:
        mode = os.fstat(descriptor).st_mode
        rights &= _handled() if stat.S_ISDIR(mode) else _handled() & _FOR_FILES
        # A job may have put a link in place of a folder above a writable path.
        diverted = named and rights & _WRITE_FILE and os.readlink(f"/proc/self/fd/{descriptor}") != path
        if rights and not (diverted or stat.S_ISLNK(mode)):
            yield rights, descriptor
    finally:
        os.close(descriptor)
