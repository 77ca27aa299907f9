"""What is kept of a project from job to job: its files' contents, its snapshots, and spare copies.

Whoever needs a snapshot keeps a hard link to its file, so one with no other link is needed no more.
"""

import fcntl
import marshal
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.records.folder import remove_tree
from mur_mcp.workspace import manifest
from mur_mcp.workspace.files import Blobs, short_hash, write_whole
from mur_mcp.workspace.git import Repository
from mur_mcp.workspace.snapshot import Known, SnapshotTaker
from mur_mcp.workspace.threads import locked, try_lock
from mur_mcp.workspace.worktree import Snapshot

_LONGEST_SPARE_NS = 14 * 86400 * 10**9


def _copies(home: Home) -> Path:
    return home.private / "copies"


class ProjectStore:
    """One project's folder under $MUR_HOME/mcp/copies, which all servers share."""

    def __init__(self, home: Home, folder: Path) -> None:
        self._home, self.folder = home, folder
        self.blobs_folder = folder / "blobs"
        self._snapshots, self._spares, self._known = folder / "snapshots", folder / "spares", folder / "known"

    @classmethod
    def of(cls, home: Home, project: Path) -> "ProjectStore":
        return cls(home, _copies(home) / short_hash(project))

    def lock(self, purpose: str) -> Path:
        """Beside the folder, so that it outlives it."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return self.folder.with_suffix(f".{purpose}")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Nothing is collected meanwhile."""
        with locked(self.lock("use"), fcntl.LOCK_SH):
            for folder in (self.blobs_folder, self._snapshots, self._spares):
                folder.mkdir(parents=True, exist_ok=True)
            yield

    def has(self, snapshot: Snapshot) -> bool:
        return bool(snapshot.id) and (self._snapshots / snapshot.id).exists()

    def snapshot(self, key: str, repository: Repository, *, branch: bool, remapped: bool) -> Snapshot:
        """Taken by the first who asks with this key."""
        file = self._snapshots / short_hash(key, branch, remapped)
        with locked(file.with_suffix(".lock")):
            if not file.exists():
                blobs, known = Blobs(self.blobs_folder), self._known_files()
                taker = SnapshotTaker(self._home, repository, blobs, known, branch=branch, remapped=remapped)
                write_whole(file, manifest.dump(taker.take(file.name), taker.manifest))
                if taker.known != known:
                    write_whole(self._known, marshal.dumps(taker.known, 2))
        return manifest.load_snapshot(file)

    def hold(self, snapshot: Snapshot, link: Path) -> None:
        link.unlink(missing_ok=True)
        os.link(self._snapshots / snapshot.id, link)

    def take_spare(self, target: Path) -> bool:
        """Moves the copy that was used last to `target`, if there is one."""
        for spare in sorted(self._spares.glob("*"), reverse=True):
            with suppress(FileNotFoundError):
                spare.rename(target)
                return True
        return False

    def give_spare(self, copy: Path, size: int, most_bytes: int) -> None:
        with self.in_use():
            copy.rename(self._spares / f"{time.time_ns()}-{size}-{os.urandom(2).hex()}")
        trim_spares(self._home, most_bytes)

    def collect(self) -> None:
        with self.lock("use").open("a") as lock:
            if not try_lock(lock.fileno()):
                return
            files = list(self._snapshots.glob("*"))
            needed = [file for file in files if file.stat().st_nlink > 1]
            if not needed:
                # First, since it vouches for the blobs.
                self._known.unlink(missing_ok=True)
                remove_tree(self.folder)
                return
            if unneeded := [file for file in files if file.with_suffix("") not in needed]:
                self._keep_blobs_of(needed)
            for file in unneeded:
                file.unlink()
            for scratch in self.folder.glob("git-*"):
                remove_tree(scratch)

    def _keep_blobs_of(self, snapshots: list[Path]) -> None:
        names = {name for _, name in self._known_files().values()}
        for held in map(manifest.load_manifest, snapshots):
            names.update(entry[1] for entry in held.entries.values())
            names.update(checkout.pack for checkout in held.checkouts.values())
        Blobs(self.blobs_folder).keep_only(names)

    def _known_files(self) -> Known:
        try:
            known: Known = marshal.loads(self._known.read_bytes())
        except (FileNotFoundError, EOFError, ValueError):
            return {}
        return known


def trim_spares(home: Home, most_bytes: int) -> None:
    """Keeps the newest that fit. A project's first counts twice, for the blobs that it holds."""
    total, counted, now = 0, set(), time.time_ns()
    for spare in sorted(_copies(home).glob("*/spares/*"), key=lambda spare: spare.name, reverse=True):
        given_at, size = map(int, spare.name.split("-")[:2])
        size *= 1 if spare.parent in counted else 2
        if total + size <= most_bytes and now - given_at < _LONGEST_SPARE_NS:
            total += size
            counted.add(spare.parent)
            continue
        with suppress(FileNotFoundError):
            remove_tree(spare.rename(_copies(home) / f"{spare.name}.unwanted"))


def collect(home: Home, most_bytes: int) -> None:
    trim_spares(home, most_bytes)
    for folder in _copies(home).glob("*"):
        if folder.suffix == ".unwanted":
            remove_tree(folder)
        elif not folder.suffix:
            ProjectStore(home, folder).collect()
