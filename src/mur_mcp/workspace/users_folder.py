"""The user's own folder. Only this merges into it, and it never goes through a link.

A merge's plan is carried out under a journal. Each new file is drafted, then swapped in by one rename, and
what it displaced is checked and held under the draft's name until all is done. So a failure can be rolled
back, and after a kill each file is either as it was or as it should be.
"""

import ctypes
import errno
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mur_mcp.errors import MurError, quoted
from mur_mcp.files import Opener, folder_within, is_closed
from mur_mcp.workspace.changes import ChangeSet
from mur_mcp.workspace.snapshot import (
    LINK,
    TOP,
    Snapshot,
    Version,
    Writes,
    attributes_of,
    is_among,
    is_file,
    is_folder,
    joined,
    parents,
    same,
)
from mur_mcp.workspace.store import UNREAD, Contents, checkpoint, chunks, name_of, open_file

_LIBC = ctypes.CDLL(None, use_errno=True)
_RENAME, _NO_REPLACE = ("renameat2", 1) if sys.platform == "linux" else ("renameatx_np", 4)
_EXCHANGE = 2
_GONE = (FileNotFoundError, NotADirectoryError)

# For macOS's copyfile: the ACL and the extended attributes.
_ACL_AND_ATTRIBUTES = 5

Mark = int | None
# A function and its arguments. There can be one for each of 100,000 files, so they are kept small.
Rollback = list[tuple[Any, ...]]


@dataclass
class Journal:
    """A merge that has begun. It is stored before the folder is touched."""

    effect: ChangeSet
    # By path, the name under which its new version is drafted, and its old one is then held.
    drafts: dict[str, str]
    # Set once all drafts are whole.
    swapping: bool = False


class UsersFolder:
    """A merge's target. It remembers each path as it first found it, and keeps that content in the store."""

    def __init__(self, root: Path, contents: Contents, opener: Opener) -> None:
        self.root, self.contents, self._opener = root, contents, opener
        self._found: dict[str, tuple[Version | None, Mark]] = {}
        self._names: dict[str, set[str]] = {}

    def at(self, path: str) -> Version | None:
        if path not in self._found:
            checkpoint()
            self._found[path] = self._read(path)
        return self._found[path][0]

    def names_in(self, folder: str) -> set[str]:
        """Empty for what is no folder, or lies beneath a link."""
        if folder not in self._names:
            self._names[folder] = set()
            with suppress(*_GONE), folder_within(self.root, folder) as opened:
                self._names[folder] = set(os.listdir(opened))
        return self._names[folder]

    def taken_in_another_case(self, writes: Writes) -> set[str]:
        removed = {path.casefold() for path, entry in writes.items() if not entry}
        taken = (
            path for path, entry in writes.items() if entry and not self.at(path) and self._found[path][1]
        )
        return {path for path in taken if path.casefold() not in removed}

    def journal_for(self, writes: Writes) -> Journal:
        for folder in {path.rpartition("/")[0] or TOP for path in writes} - writes.keys():
            if not os.access(self.root / folder, os.W_OK | os.X_OK):
                what = f"{self.root / folder} is not writable, so nothing was changed"
                raise MurError("E-STO-004", what, "make it writable, and try again")
        before = {path: self.at(path) for each in writes for path in (each, *parents(each))}
        old, new = (Snapshot(self.contents).edited(side).id for side in (before, before | writes))
        drafts = {}
        for path, entry in writes.items():
            if any(side and not is_folder(side) for side in (entry, before[path])):
                # In the nearest folder that is there throughout, so that a rename can put it in place.
                folder = next((each for each in parents(path) if each not in writes), "")
                drafts[path] = joined(folder, f".mur-apply-{os.urandom(6).hex()}")
        return Journal(ChangeSet(old, new), drafts)

    def carry_out(self, writes: Writes, journal: Journal, store_journal: Callable[[], None]) -> None:
        """If it raises, the folder is as it was."""
        if top := self.at(TOP) if TOP in writes else None:
            self._carry_out_with(top, writes, journal, store_journal)
        else:
            self._carry_out(writes, journal, store_journal)
        for path, new in writes.items():
            closed = new.mode if new and is_folder(new) and is_closed(new.mode) else None
            self._opener.close_to(os.path.normpath(f"{self.root}/{path}"), closed)

    def _carry_out_with(
        self, top: Version, writes: Writes, journal: Journal, store_journal: Callable[[], None]
    ) -> None:
        """Drafts lie in the top folder, so it is writable from before the first until after the last."""
        wanted = writes[TOP] or top
        self._set_mode(TOP, wanted.mode | 0o700, Rollback())
        try:
            self._carry_out(
                {path: new for path, new in writes.items() if path != TOP}, journal, store_journal
            )
            self._set_attributes(TOP, wanted, Rollback())
            top = wanted
        finally:
            self._set_mode(TOP, _held_open(top.mode), Rollback())

    def _carry_out(self, writes: Writes, journal: Journal, store_journal: Callable[[], None]) -> None:
        drafts, rollback = journal.drafts, Rollback()
        store_journal()
        try:
            for path, entry in writes.items():
                if entry and not is_folder(entry):
                    self._write_draft(path, drafts[path], entry)
            self._sync(writes, drafts)
            journal.swapping = True
            store_journal()
            self._swap(writes, drafts, rollback)
        except BaseException:
            for step, *arguments in reversed(rollback):
                with suppress(OSError, MurError):
                    step(*arguments)
            self.clear_up_after(journal)
            raise
        for draft in drafts.values():
            self._remove(draft)
            self._remove(f"{draft}.old")

    def _swap(self, writes: Writes, drafts: dict[str, str], rollback: Rollback) -> None:
        """New files come before old ones go, but for those that need an old one's place."""
        order = sorted(writes)
        for path in order:
            if (old := self.at(path)) and is_folder(old):
                self._set_mode(path, old.mode | 0o700, rollback)
        blocked = {path for path, new in writes.items() if new and self._is_in_the_way(path, new)}
        late = {path for path, new in writes.items() if new and blocked and is_among(path, blocked)}
        for path in order:
            if (new := writes[path]) and path not in late:
                self._put(path, new, drafts, rollback, replaces=bool(self.at(path)))
        for path in reversed(order):
            if not writes[path] or path in blocked:
                self._take_away(path, drafts, rollback)
        for path in order:
            if (new := writes[path]) and path in late:
                self._put(path, new, drafts, rollback, replaces=False)
        for path in reversed(order):
            if (new := writes[path]) and is_folder(new):
                if not is_folder(self.at(path)):
                    with folder_within(self.root, path) as made:
                        _give(made, new.attributes, _held_open(new.mode))
                else:
                    self._set_attributes(path, new, rollback)
                    self._set_mode(path, _held_open(new.mode), rollback)

    def clear_up_after(self, journal: Journal) -> None:
        """After a kill. An edit that was displaced in that very moment goes back to its place."""
        sides = [Snapshot(self.contents, side) for side in (journal.effect.before, journal.effect.after)]
        for path, draft in journal.drafts.items():
            for name in (f"{draft}.old", draft):
                self._opener.open(f"{self.root}/{name}")
                held = self._version(name, keep=False) if journal.swapping and self._mark(name) else None
                now = self._version(path, keep=False) if held and self._mark(path) else None
                # The merge that was killed may have opened it.
                is_known = any(same(_readable(held), _readable(side.at(path))) for side in sides)
                # Without an exchange, a path is empty for a moment while both its versions are drafts.
                is_between = not now and name != draft and self._mark(draft)
                if held and (is_between or not is_known):
                    is_free = not now or same(now, sides[1].at(path))
                    try:
                        self._rename(name, path if is_free else f"{path}.displaced-{draft[-6:]}", 0)
                    except _GONE:
                        continue
                self._remove(name)

    def _is_in_the_way(self, path: str, new: Version) -> bool:
        old = self.at(path)
        return is_folder(old) != is_folder(new) if old else self._found[path][1] is not None

    def _put(
        self, path: str, new: Version, drafts: dict[str, str], rollback: Rollback, *, replaces: bool
    ) -> None:
        with self._unless_changed(path):
            if is_folder(new):
                if not replaces:
                    self._call(os.mkdir, path)
                    rollback.append((self._call, os.rmdir, path))
                return
            written = self._mark(draft := drafts[path])
            self._exchange(draft, path) if replaces else self._rename(draft, path, _NO_REPLACE)
            rollback.append((self._take_back, path, draft, written, replaces))
            if replaces:
                self._require_as_found(path, draft)

    def _take_away(self, path: str, drafts: dict[str, str], rollback: Rollback) -> None:
        with self._unless_changed(path):
            if (old := self.at(path)) and is_folder(old):
                self._call(os.rmdir, path)
                rollback.append((self._remake, path, old))
            elif old:
                self._rename(path, held := f"{drafts[path]}.old", 0)
                rollback.append((self._rename, held, path, _NO_REPLACE))
                self._require_as_found(path, held)

    def _remake(self, path: str, folder: Version) -> None:
        self._call(os.mkdir, path)
        with folder_within(self.root, path) as made:
            _give(made, folder.attributes, folder.mode | 0o700)

    def _take_back(self, path: str, draft: str, written: Mark, replaced: bool) -> None:
        """What the user has saved over our file since then stays."""
        if self._mark(path) == written:
            self._exchange(draft, path) if replaced else self._remove(path)

    def _require_as_found(self, path: str, displaced: str) -> None:
        found, mark = self._found[path]
        if self._mark(displaced) != mark or not same(self._version(displaced, keep=False), found):
            raise FileExistsError

    @contextmanager
    def _unless_changed(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, (FileExistsError, *_GONE)) and error.errno != errno.ENOTEMPTY:
                raise
            what = f"conflict in {quoted(path, 200)}, which changed at that very moment"
            raise MurError("E-GIT-002", what, "nothing was changed; try again") from None

    def _write_draft(self, path: str, draft: str, entry: Version) -> None:
        checkpoint()
        with self._entry(draft) as (folder, name):
            if entry.mode == LINK:
                os.symlink(entry.content, name, dir_fd=folder)
                return
            self.contents.write(entry.content, name, folder)
            with open_file(name, folder) as made:
                if not entry.content.startswith(UNREAD) and name_of(chunks(made)) != entry.content:
                    raise self.contents.damaged(entry.content)
                replaces = is_file(self.at(path))
                if replaces and sys.platform == "darwin":
                    with self._entry(path) as (above, old_name), open_file(old_name, above) as old:
                        _LIBC.fcopyfile(old.fileno(), made.fileno(), None, _ACL_AND_ATTRIBUTES)
                _give(made.fileno(), entry.attributes, entry.mode, inherits=not replaces)

    def _sync(self, writes: Writes, drafts: dict[str, str]) -> None:
        """Or a power cut could leave an empty file in a whole one's place."""
        for path, draft in drafts.items():
            if is_file(self.at(path)) and is_file(writes[path]):
                with (
                    suppress(PermissionError),
                    self._entry(draft) as (folder, name),
                    open_file(name, folder) as made,
                ):
                    os.fsync(made.fileno())

    def _exchange(self, draft: str, path: str) -> None:
        if not self._rename(draft, path, _EXCHANGE):
            self._rename(path, f"{draft}.old", 0)
            self._rename(draft, path, 0)
            self._rename(f"{draft}.old", draft, 0)

    def _rename(self, source: str, target: str, flags: int) -> bool:
        """Returns False for an exchange on a file system that has none."""
        with self._entry(source) as (old_folder, old), self._entry(target) as (new_folder, new):
            if flags and (rename := getattr(_LIBC, _RENAME, None)):
                sys.audit("os.rename", old, new, old_folder, new_folder)
                if rename(old_folder, os.fsencode(old), new_folder, os.fsencode(new), flags) == 0:
                    return True
                if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                    raise OSError(code, os.strerror(code), target)
            if flags == _NO_REPLACE and self._mark(target):
                raise FileExistsError
            if flags != _EXCHANGE:
                os.rename(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)
        return flags != _EXCHANGE

    def _set_mode(self, path: str, mode: int, rollback: Rollback) -> None:
        with self._unless_changed(path), folder_within(self.root, path) as folder:
            old = os.fstat(folder).st_mode
            if (old ^ mode) & 0o777:
                rollback.append((self._set_mode, path, old, Rollback()))
                os.fchmod(folder, mode & 0o777 | old & 0o7000)

    def _set_attributes(self, path: str, folder: Version, rollback: Rollback) -> None:
        """Leaves the folder open to its owner."""
        with self._unless_changed(path), folder_within(self.root, path) as opened:
            if (old := self._version(path, keep=False)).attributes != folder.attributes:
                rollback.append((self._set_attributes, path, old, Rollback()))
                _give(opened, folder.attributes, old.mode | 0o700, inherits=False)

    def _remove(self, path: str) -> None:
        with suppress(*_GONE):
            self._call(os.unlink, path)

    def _call(self, function: Callable[..., None], path: str) -> None:
        with self._entry(path) as (folder, name):
            function(name, dir_fd=folder)

    @contextmanager
    def _entry(self, path: str) -> Iterator[tuple[int, str]]:
        parent, _, name = path.rpartition("/")
        with folder_within(self.root, parent) as folder:
            yield folder, name

    def _mark(self, path: str) -> Mark:
        """It outlasts a rename."""
        with suppress(*_GONE), self._entry(path) as (folder, name):
            found = os.lstat(name, dir_fd=folder)
            return hash((found.st_ino, found.st_mode, found.st_mtime_ns, found.st_size)) or 1
        return None

    def _read(self, path: str) -> tuple[Version | None, Mark]:
        parent, _, name = path.rpartition("/")
        mark = self._mark(path)
        # A file system without case would answer for a name that is not there.
        is_there = mark and (path == TOP or name in self.names_in(parent))
        return self._version(path, keep=True) if is_there else None, mark

    def _version(self, path: str, *, keep: bool) -> Version:
        with self._entry(path) as (folder, name):
            found = os.lstat(name, dir_fd=folder)
            if stat.S_ISLNK(found.st_mode):
                return Version(LINK, os.readlink(name, dir_fd=folder))
            attributes = attributes_of(f"{self.root}/{path}", found)
            mode = self._opener.true_mode(found) & ~0o7000
            if not stat.S_ISREG(mode):
                return Version(mode, attributes=attributes)
            with open_file(name, folder) as file:
                content = self.contents.add(file) if keep else name_of(chunks(file))
        return Version(mode, content, found.st_mtime_ns, found.st_size, attributes)


def _held_open(folder_mode: int) -> int:
    """A folder that is to be closed is closed last, by the opener."""
    return folder_mode | 0o700 * is_closed(folder_mode)


def _readable(entry: Version | None) -> Version | None:
    return entry and entry._replace(mode=entry.mode | 0o400)


def _give(made: int, attributes: str, mode: int, *, inherits: bool = True) -> None:
    """Gives a file its mode, and as much of its owner and attributes as this user may.

    A new one also `inherits` from the folder around it, such as a group or an access list.
    """
    kept = json.loads(attributes or "{}")
    special = kept.pop("bits", 0)
    user, group = kept.pop("owner", (-1, -1) if inherits else (os.geteuid(), os.getegid()))
    for owner in ((-1, group), (user, -1)) if user >= 0 else ():
        with suppress(OSError):
            os.fchown(made, *owner)
    if sys.platform == "linux":
        with suppress(OSError):
            kept = kept if inherits else dict.fromkeys(os.listxattr(made)) | kept
        for name, value in kept.items():
            with suppress(OSError):
                os.removexattr(made, name) if value is None else os.setxattr(made, name, bytes.fromhex(value))
    os.fchmod(made, stat.S_IMODE(mode) | special | os.fstat(made).st_mode & stat.S_ISGID * inherits)
