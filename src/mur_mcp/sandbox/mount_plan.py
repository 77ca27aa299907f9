"""From rules to the mounts that enforce them."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mur_mcp.process.helper.mount_calls import CREATE, NO_DEVICES, NO_EXEC, OPTIONAL, READ_ONLY, Entry
from mur_mcp.sandbox.access import CHANGE, EXECUTE, READ_FILES, Rules, access_at, inside, parent_of
from mur_mcp.sandbox.policy import on_disk
from mur_mcp.sandbox.spec import View

# A closed folder can be passed through, to what is reopened in it, but not listed.
CLOSED, OPEN = 0o111, 0o755
# Kinds of mount that show nothing but what is mounted in them.
_EMPTY = ("folder", "skeleton", "new", "bare tmp")


class Mount(NamedTuple):
    """One mount, as the namespace keeper takes it."""

    at: str
    # bind, folder, skeleton, overlay, new or borrow; or `tmp` or `bare tmp`, which become binds.
    kind: str
    arguments: tuple[Any, ...]
    flags: int = 0
    # Mounts beneath `at` that stay on top, by relative path.
    lifted: tuple[str, ...] = ()


def folder(at: str, mode: int, entries: Sequence[Entry] = ()) -> Mount:
    return Mount(at, "folder", (mode, tuple(entries)), READ_ONLY)


def flags_for(access: int) -> int:
    return NO_DEVICES | (0 if access & CHANGE else READ_ONLY) | (0 if access & EXECUTE else NO_EXEC)


def entries_of(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except OSError:
        return []


def links_in(path: str) -> list[Entry]:
    return [(entry.name, os.readlink(entry.path)) for entry in entries_of(path) if entry.is_symlink()]


def plan(rules: Rules, given: Sequence[Mount], views: Sequence[View]) -> list[Mount]:
    """The `given` mounts and those that the rules need around them, outermost first.

    A bind's source is the path as the job sees it, which may lie in a view.
    """
    return _Planner(rules, given, views).mounts()


class _Planner:
    def __init__(self, rules: Rules, given: Sequence[Mount], views: Sequence[View]) -> None:
        self._rules, self._views = dict(rules), views
        self._given = {mount.at: mount for mount in given}
        self._starts = {str(view.at) for view in views}
        self._planned: dict[str, Mount] = {}

    def mounts(self) -> list[Mount]:
        for path in list(self._rules):
            if path not in self._given and not self._type(path):
                self._guard_absent(path)
        for path in self._starts:
            self._make_room(path)
        for path in sorted({*self._rules, *self._given, *self._starts}):
            around = self._around(path)
            if mount := self._given.get(path) or self._needed(path, around):
                self._add(mount, around)
        return list(self._planned.values())

    def _type(self, path: str) -> int:
        for place in on_disk(self._views, path):
            with suppress(OSError):
                return stat.S_IFMT(os.lstat(place).st_mode)
        return 0

    def _around(self, path: str) -> Mount | None:
        while path != "/":
            if (path := parent_of(path)) in self._planned:
                return self._planned[path]
        return None

    def _show_entries(self, path: str) -> None:
        """Gives each entry of a folder a rule of its own, so that the folder itself can be made otherwise."""
        for entry in (entry for place in on_disk(self._views, path) for entry in entries_of(place)):
            inner = os.path.join(path, entry.name)
            self._rules.setdefault(inner, access_at(self._rules, inner))

    def _guard_absent(self, path: str) -> None:
        """Nothing can be mounted on a closed or read-only path that does not exist. Its folder is frozen."""
        above = parent_of(path)
        while not self._type(above):
            above = parent_of(above)
        access = access_at(self._rules, above)
        if access & CHANGE and not self._rules[path] & CHANGE:
            self._show_entries(above)
            self._rules[above] = access & ~CHANGE

    def _make_room(self, at: str) -> None:
        """A view may stand where the host has nothing. The folder above is then rebuilt from its entries."""
        above = at
        while not os.path.lexists(above):
            above = parent_of(above)
        covered = any(inside(parent_of(at), start) for start in self._starts)
        if (
            above != at
            and not covered
            and access_at(self._rules, above) & READ_FILES
            and above not in self._given
        ):
            self._show_entries(above)
            self._given[above] = folder(above, OPEN, links_in(above))

    def _needed(self, path: str, around: Mount | None) -> Mount | None:
        access, kind = access_at(self._rules, path), self._type(path)
        hidden = bool(around and around.kind in _EMPTY)
        if kind in (0, stat.S_IFLNK) or inside(path, "/proc") or not (around or path == "/"):
            return None
        if not access & READ_FILES:
            if hidden or (kind == stat.S_IFSOCK and around and around.kind == "tmp"):
                return None
            # A device that may not be used is the one file that not even root can open.
            closed = Mount(path, "bind", ("/dev/null",), READ_ONLY | NO_DEVICES)
            mask = folder(path, CLOSED) if kind == stat.S_IFDIR else closed
            return mask._replace(flags=mask.flags | OPTIONAL)
        # A device is written through a read-only mount, which still protects its mode.
        flags = READ_ONLY if inside(path, "/dev") and not inside(path, "/dev/shm") else flags_for(access)
        if (
            around
            and around.kind == "bind"
            and around.flags & ~(CREATE | OPTIONAL) == flags
            and path not in self._starts
        ):
            return None
        return Mount(path, "bind", (path,), flags | OPTIONAL)

    def _add(self, mount: Mount, around: Mount | None) -> None:
        in_view = bool(around and any(inside(around.at, start) for start in self._starts))
        if around and (around.kind in _EMPTY or (in_view and mount.at in self._starts)):
            mount = mount._replace(flags=mount.flags | CREATE)
        if around and around.kind == "bind" and not around.flags & READ_ONLY:
            # A mount point cannot be renamed. A folder between the two could be, and so free what it holds.
            step = around.at.rstrip("/")
            for name in mount.at[len(step) + 1 :].split("/")[:-1]:
                step = f"{step}/{name}"
                self._planned[step] = Mount(step, "bind", (step,), around.flags & ~CREATE | OPTIONAL)
        self._planned[mount.at] = mount
