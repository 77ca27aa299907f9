"""The user's own folder, as an apply reads and writes it: never through a link."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyio.from_thread import check_cancelled

from mur_mcp.errors import MurError
from mur_mcp.workspace.files import (
    LINK,
    Blobs,
    Version,
    copy_content,
    create_file,
    folder_within,
    is_folder,
    mark_of,
    mode_of,
    open_file,
    parents,
)
from mur_mcp.workspace.manifest import joined

Writes = dict[str, Version | None]


class UsersFolder:
    """Remembers each path as it first found it."""

    def __init__(self, root: Path, blobs: Blobs) -> None:
        self.root, self._blobs = root, blobs
        self._found: dict[str, tuple[Version | None, int | None]] = {}
        self._names: dict[str, set[str]] = {}

    def at(self, path: str) -> Version | None:
        if path not in self._found:
            check_cancelled()
            self._found[path] = self._read(path)
        return self._found[path][0]

    def names_in(self, folder: str) -> set[str]:
        """Empty for what is no folder, or lies beneath a link."""
        if folder not in self._names:
            self._names[folder] = set()
            with suppress(FileNotFoundError, NotADirectoryError), folder_within(self.root, folder) as opened:
                self._names[folder] = set(os.listdir(opened))
        return self._names[folder]

    def has_changed(self, path: str) -> bool:
        return self._mark(path) != self._found[path][1]

    def is_taken_in_another_case(self, path: str) -> bool:
        return not self.at(path) and self._found[path][1] is not None

    def require_writable(self, writes: Writes) -> None:
        for folder in {path.rpartition("/")[0] for path in writes} - writes.keys():
            if not os.access(self.root / folder, os.W_OK | os.X_OK):
                what = f"{self.root / folder} is not writable, so nothing was applied"
                raise MurError("E-STO-004", what, "make it writable, and apply again")

    def draft_for(self, path: str, writes: Writes) -> str:
        """In the nearest folder that is there throughout, so that a rename can put it in place."""
        folder = next((each for each in parents(path) if each not in writes), "")
        return joined(folder, f".mur-apply-{os.urandom(6).hex()}")

    def write_draft(self, draft: str, version: Version, *, durable: bool) -> None:
        check_cancelled()
        with self._entry(draft) as (folder, name):
            if version.mode == LINK:
                os.symlink(version.content, name, dir_fd=folder)
                return
            with open_file(self._blobs.path(version.content)) as given, create_file(name, folder) as made:
                copy_content(given.fileno(), made.fileno())
                os.fchmod(made.fileno(), stat.S_IMODE(version.mode))
                if durable:
                    os.fsync(made.fileno())

    def remove_drafts(self, drafts: Iterable[str]) -> None:
        for draft in drafts:
            with suppress(FileNotFoundError, NotADirectoryError), self._entry(draft) as (folder, name):
                os.unlink(name, dir_fd=folder)

    def replace(self, writes: Writes, drafts: dict[str, str]) -> None:
        ordered = sorted(writes)
        for path in ordered:
            if (old := self.at(path)) and is_folder(old):
                self._set_mode(path, old.mode | 0o700)
        for path in reversed(ordered):
            self._clear_for(path, writes[path])
        for path in ordered:
            if path in drafts:
                with self._entry(drafts[path]) as (source, draft), self._entry(path) as (folder, name):
                    os.rename(draft, name, src_dir_fd=source, dst_dir_fd=folder)
            elif writes[path] and not is_folder(self.at(path)):
                with self._entry(path) as (folder, name):
                    os.mkdir(name, dir_fd=folder)
        for path in reversed(ordered):
            if (new := writes[path]) and is_folder(new):
                self._set_mode(path, new.mode)

    def _clear_for(self, path: str, new: Version | None) -> None:
        old = self.at(path)
        if old and (not new or is_folder(old) != is_folder(new)):
            with self._entry(path) as (folder, name):
                (os.rmdir if is_folder(old) else os.unlink)(name, dir_fd=folder)

    def _set_mode(self, path: str, mode: int) -> None:
        with folder_within(self.root, path) as folder:
            os.fchmod(folder, stat.S_IMODE(mode) | os.fstat(folder).st_mode & stat.S_ISGID)

    @contextmanager
    def _entry(self, path: str) -> Iterator[tuple[int, str]]:
        parent, _, name = path.rpartition("/")
        with folder_within(self.root, parent) as folder:
            yield folder, name

    def _mark(self, path: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._entry(path) as (folder, name):
            return mark_of(os.lstat(name, dir_fd=folder))
        return None

    def _read(self, path: str) -> tuple[Version | None, int | None]:
        parent, _, name = path.rpartition("/")
        # A file system without case would answer for a name that is not there.
        if name not in self.names_in(parent):
            return None, self._mark(path)
        with self._entry(path) as (folder, _):
            found, content = os.lstat(name, dir_fd=folder), ""
            if stat.S_ISLNK(found.st_mode):
                content = os.readlink(name, dir_fd=folder)
            elif stat.S_ISREG(found.st_mode):
                with open_file(name, folder) as file:
                    content = self._blobs.add(file)
        return Version(mode_of(found), content), mark_of(found)
