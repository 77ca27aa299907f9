"""The user's own folder. Nothing else writes into it, and this never goes through a link.

Each new file is drafted, then put in place by one rename. So after a kill each file is either as it was or as
it should be, and a second apply finishes the rest. The journal names the drafts to clear away.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mur_mcp.errors import MurError, quoted
from mur_mcp.workspace.changes import ChangeSet, Journal
from mur_mcp.workspace.snapshot import LINK, Entry, Snapshot, Writes, is_folder, joined, mode_of, parents
from mur_mcp.workspace.store import Contents, checkpoint, folder_within, open_file

_GONE = (FileNotFoundError, NotADirectoryError)

Mark = tuple[int, ...] | None


class UsersFolder:
    """A merge's target. It remembers each path as it first found it, and keeps that content in the store."""

    def __init__(self, root: Path, contents: Contents) -> None:
        self.root, self.contents = root, contents
        self._found: dict[str, tuple[Entry | None, Mark]] = {}
        self._names: dict[str, set[str]] = {}

    def at(self, path: str) -> Entry | None:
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
        for folder in {path.rpartition("/")[0] for path in writes} - writes.keys():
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
        store_journal()
        try:
            for path, entry in writes.items():
                if entry and not is_folder(entry):
                    self._write_draft(journal.drafts[path], entry)
            if moved := [path for path in writes if self._mark(path) != self._found[path][1]]:
                what = f"conflict: {quoted(moved[0], 200)} changed during the apply"
                raise MurError("E-GIT-002", what, "apply again")
            self._replace(dict(sorted(writes.items())), journal.drafts)
        finally:
            self.clear_up_after(journal)

    def clear_up_after(self, journal: Journal) -> None:
        for draft in journal.drafts.values():
            with suppress(*_GONE), self._entry(draft) as (folder, name):
                os.unlink(name, dir_fd=folder)

    def _replace(self, writes: Writes, drafts: dict[str, str]) -> None:
        for path in writes:
            if (old := self.at(path)) and is_folder(old):
                self._set_mode(path, old.mode | 0o700)
        for path, new in reversed(writes.items()):
            if (old := self.at(path)) and (not new or is_folder(old) != is_folder(new)):
                with self._entry(path) as (folder, name):
                    (os.rmdir if is_folder(old) else os.unlink)(name, dir_fd=folder)
        for path, new in writes.items():
            if new and not is_folder(new):
                with self._entry(drafts[path]) as (source, draft), self._entry(path) as (folder, name):
                    os.rename(draft, name, src_dir_fd=source, dst_dir_fd=folder)
            elif new and not is_folder(self.at(path)):
                with self._entry(path) as (folder, name):
                    os.mkdir(name, dir_fd=folder)
        for path, new in reversed(writes.items()):
            if new and is_folder(new):
                self._set_mode(path, new.mode)

    def _write_draft(self, draft: str, entry: Entry) -> None:
        checkpoint()
        with self._entry(draft) as (folder, name):
            if entry.mode == LINK:
                os.symlink(entry.content, name, dir_fd=folder)
                return
            self.contents.write(entry.content, name, folder)
            with open_file(name, folder) as made:
                os.fchmod(made.fileno(), stat.S_IMODE(entry.mode))

    def _set_mode(self, path: str, mode: int) -> None:
        with folder_within(self.root, path) as folder:
            os.fchmod(folder, stat.S_IMODE(mode) | os.fstat(folder).st_mode & stat.S_ISGID)

    @contextmanager
    def _entry(self, path: str) -> Iterator[tuple[int, str]]:
        parent, _, name = path.rpartition("/")
        with folder_within(self.root, parent) as folder:
            yield folder, name

    def _mark(self, path: str) -> Mark:
        with suppress(*_GONE), self._entry(path) as (folder, name):
            found = os.lstat(name, dir_fd=folder)
            return found.st_ino, found.st_mode, found.st_ctime_ns, found.st_size
        return None

    def _read(self, path: str) -> tuple[Entry | None, Mark]:
        parent, _, name = path.rpartition("/")
        mark = self._mark(path)
        # A file system without case would answer for a name that is not there.
        return self._version(path) if mark and name in self.names_in(parent) else None, mark

    def _version(self, path: str) -> Entry:
        with self._entry(path) as (folder, name):
            found = os.lstat(name, dir_fd=folder)
            if stat.S_ISLNK(found.st_mode):
                return Entry(LINK, os.readlink(name, dir_fd=folder))
            if not stat.S_ISREG(found.st_mode):
                return Entry(mode_of(found))
            with open_file(name, folder) as file:
                content = self.contents.add(file)
        return Entry(mode_of(found), content, found.st_mtime_ns, found.st_size)
