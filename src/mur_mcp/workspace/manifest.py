"""What a snapshot holds."""

import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.workspace.files import Version, parents
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.worktree import Snapshot

# A Version as a plain tuple, which loads several times as fast.
Entry = tuple[int, str, int]


@dataclass(frozen=True)
class Checkout:
    """A repository in the project, as it was: the project's own, a submodule, or one that just lies there."""

    repository: Repository
    settings: dict[str, str]
    # For a branch: HEAD with the user's uncommitted changes, and a blob that packs what HEAD lacks of it.
    commit: str = ""
    pack: str = ""
    submodules: tuple[str, ...] = ()

    @contextmanager
    def git_on(self, files: Path, within: Path) -> Iterator[Git]:
        with self.repository.scratch(files, within, self.settings) as git:
            yield git


@dataclass
class Manifest:
    """Every path of a snapshot. Once that is taken, it never changes."""

    entries: dict[str, Entry] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    # Files and links that name the project's path, which a copy at another path must change.
    relocated: set[str] = field(default_factory=set)
    # By path in the project; the project's own is "".
    checkouts: dict[str, Checkout] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def version(self, path: str) -> Version | None:
        return Version(*self.entries[path]) if path in self.entries else None

    def checkout_of(self, path: str) -> str:
        return next((folder for folder in parents(path) if folder in self.checkouts), "")


_remembered: dict[tuple[str, int, int], Manifest] = {}
_loading = threading.Lock()


def dump(snapshot: Snapshot, manifest: Manifest) -> bytes:
    return pickle.dumps(snapshot) + pickle.dumps(manifest)


def load_snapshot(file: Path) -> Snapshot:
    with file.open("rb") as stream:
        snapshot: Snapshot = pickle.load(stream)
    return snapshot


def load_manifest(file: Path) -> Manifest:
    """The last two are remembered: a run's own, and the one that its spare copies hold."""
    with file.open("rb") as stream, _loading:
        found = os.fstat(stream.fileno())
        key = (pickle.load(stream).id, found.st_ino, found.st_mtime_ns)
        _remembered[key] = manifest = _remembered.pop(key, None) or pickle.load(stream)
        if len(_remembered) > 2:
            del _remembered[next(iter(_remembered))]
        return manifest


def within(folder: str, path: str) -> str:
    """`path` as it is called inside `folder`."""
    return path[len(folder) + 1 :] if folder else path


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
