"""A copy of a project on disk. It knows a mark for each of its files, so only what changed is touched."""

import marshal
import os
import pickle
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from anyio.from_thread import check_cancelled

from mur_mcp.records.folder import remove_tree
from mur_mcp.workspace.dependencies import relocate
from mur_mcp.workspace.files import Blobs, copy_file, create_file, mark_of, short_hash, walk_own
from mur_mcp.workspace.manifest import Entry, Manifest, load_manifest
from mur_mcp.workspace.store import ProjectStore
from mur_mcp.workspace.worktree import Worktree


@dataclass(frozen=True)
class Touched:
    """The paths of a copy that are not as they were given, though their content may be."""

    present: dict[str, os.stat_result]
    gone: set[str]


class Copy:
    """The files at a workspace's root. Its records lie in `copy/`, and go with it when it is spare."""

    def __init__(self, worktree: Worktree, store: ProjectStore) -> None:
        self._worktree, self._store = worktree, store
        self._root, self._records = worktree.root, worktree.owner / "copy"
        self._marks: dict[str, int] = {}

    def fill(self, snapshot: Path, manifest: Manifest, entries: dict[str, Entry], blobs: Blobs) -> None:
        """Makes it hold `entries`, which are the snapshot's with any changes that the job starts from."""
        self.discard()
        self._start_from_spare(snapshot, manifest, entries)
        marks = self._marks
        # Only a folder has no content.
        folders = (path for path, entry in entries.items() if not entry[1] and marks.get(path) != entry[0])
        todo = sorted({*folders, *entries.keys() - marks.keys()})
        for path in todo:
            relocated = path in manifest.relocated and entries[path] == manifest.entries[path]
            self._make(path, entries[path], blobs, relocated)
        # Last, since a folder may be read-only.
        for path in reversed(todo):
            if stat.S_ISDIR(mode := entries[path][0]):
                os.chmod(f"{self._root}/{path}", stat.S_IMODE(mode))
                marks[path] = mode
        os.link(snapshot, self._records / "snapshot")
        self._write_marks()

    def touched(self) -> Touched:
        self._marks = read_marks(self._worktree)
        unseen = dict(self._marks)
        return Touched(walk_own(self._root, unseen), set(unseen))

    def holds(self, path: str, touched: Touched) -> bool:
        return path in touched.present or (path in self._marks and path not in touched.gone)

    def release(self, manifest: Manifest, touched: Touched, changed: Iterable[str], most_bytes: int) -> None:
        """Takes out all that is not the snapshot's, and leaves the rest for the next job."""
        marks = self._marks
        for path in touched.gone:
            del marks[path]
        marks |= {path: mark_of(found) for path, found in touched.present.items()}
        self._take_out({*touched.present, *changed, *manifest.relocated} & marks.keys(), manifest.entries)
        self._write_marks()
        self._root.rename(self._records / "work")
        self._store.give_spare(self._records, self._worktree.base.size, most_bytes)

    def discard(self) -> None:
        remove_tree(self._root)
        remove_tree(self._records)

    def _start_from_spare(self, snapshot: Path, manifest: Manifest, entries: dict[str, Entry]) -> None:
        if self._store.take_spare(self._records):
            try:
                (self._records / "work").rename(self._root)
                self._marks, earlier = read_marks(self._worktree), self._records / "snapshot"
                held = manifest.entries if earlier.samefile(snapshot) else load_manifest(earlier).entries
                stale = [] if held is entries else [p for p in self._marks if held[p] != entries.get(p)]
                self._take_out({*stale, *manifest.relocated & self._marks.keys()}, entries)
                earlier.unlink()
                return
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                # Somebody has tampered with it, or the power failed.
                self.discard()
        self._marks = {}
        self._records.mkdir()
        self._root.mkdir()

    def _take_out(self, paths: Iterable[str], wanted: dict[str, Entry]) -> None:
        for path in sorted(paths, reverse=True):
            place = f"{self._root}/{path}"
            found = os.lstat(place)
            if not stat.S_ISDIR(found.st_mode):
                os.unlink(place)
            elif path in wanted and stat.S_ISDIR(wanted[path][0]):
                self._marks[path] = mark_of(found)
                continue
            else:
                os.rmdir(place)
            del self._marks[path]

    def _make(self, path: str, entry: Entry, blobs: Blobs, relocated: bool) -> None:
        (mode, content, mtime_ns), place = entry, f"{self._root}/{path}"
        paths = str(self._worktree.project), str(self._root)
        check_cancelled()
        if stat.S_ISDIR(mode):
            if path not in self._marks:
                os.mkdir(place, 0o700)
            return
        if stat.S_ISLNK(mode):
            os.symlink(relocate(os.fsencode(content), *paths) if relocated else content, place)
        elif relocated:
            with create_file(place) as file:
                file.write(relocate(blobs.read(content), *paths))
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            # A time of its own, or Python would trust what a followed job compiled for its own copy.
            seconds = max(0, mtime_ns // 10**9 - 1 - int(short_hash(place), 16) % 10**6)
            os.utime(place, (seconds, seconds))
        else:
            # With its time, so that builds and caches in the ignored folders stay valid.
            self._marks[path] = mark_of(copy_file(blobs.path(content), place, mode, mtime_ns))
            return
        self._marks[path] = mark_of(os.lstat(place))

    def _write_marks(self) -> None:
        # As a new file, since ext4 waits for the disk when one is overwritten.
        (file := self._records / "marks").unlink(missing_ok=True)
        file.write_bytes(marshal.dumps(self._marks, 2))


def read_marks(worktree: Worktree) -> dict[str, int]:
    marks: dict[str, int] = marshal.loads((worktree.owner / "copy/marks").read_bytes())
    return marks
