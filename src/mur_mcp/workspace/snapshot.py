"""Taking a snapshot: the project's files go into its store, and its manifest says which is where."""

import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted, warning
from mur_mcp.workspace import dependencies
from mur_mcp.workspace.checkouts import describe_checkout
from mur_mcp.workspace.files import (
    FOLDER,
    LINK,
    Blobs,
    in_git_folder,
    listing,
    mark_of,
    mode_of,
    open_file,
)
from mur_mcp.workspace.git import Repository, c_quoted
from mur_mcp.workspace.manifest import Manifest, joined
from mur_mcp.workspace.worktree import Snapshot

# By where a file really is: its mark, and its blob.
Known = dict[str, tuple[int, str]]
Visit = Callable[[str, str], None]

_BLOCK_BYTES = 4096
_MOST_LINKS = 5000
_FILE = stat.S_IFREG | 0o644
# In a copy, git would otherwise read every file again, since their inodes differ from the index's.
_COPYS_CONFIG = b"\n[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"
_OWN_FILES_CONFIG = b"\tbare = false\n\tworktree = ..\n"
_ONLY_THE_USERS = ("worktrees", "commondir", "gitdir", "locked", "gc.pid")
_OF_ONE_WORKTREE = ("HEAD", "index", "modules", "config.worktree", "logs", "sequencer")


class SnapshotTaker:
    """Walks a project once. Only the files whose marks differ from the `known` ones are read."""

    def __init__(
        self, home: Home, repository: Repository, blobs: Blobs, known: Known, *, branch: bool, remapped: bool
    ) -> None:
        self._home, self._repository, self._blobs, self._known = home, repository, blobs, known
        self._branch, self._remapped = branch, remapped
        self._top = str(repository.top)
        self.manifest = Manifest()
        self.known: Known = {}
        self._pending: list[tuple[Visit, str, str]] = []
        self._ignored_by_git: set[str] = set()
        self._wholly_ignored: set[str] = set()
        self._shared: dict[str, Path] = {}
        self._unreadable: list[str] = []
        self._left_out = {str(home.root), str(repository.common_dir)}
        # Where the repository is the home folder, its ignored files are the user's logins.
        self._omits_ignored = Path.home().resolve().is_relative_to(repository.top)
        self._size, self._started = 0, time.time_ns()
        self._room = shutil.disk_usage(blobs.folder).free

    def take(self, name: str) -> Snapshot:
        self._add_checkout(self._repository, "")
        self._sources(self._top, "")
        while self._pending:
            visit, folder, path = self._pending.pop()
            try:
                visit(folder, path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                self._unreadable.append(path)
        if self._unreadable:
            names = ", ".join(map(quoted, self._unreadable[:8]))
            what = f"the copy lacks {len(self._unreadable)} unreadable paths: {names}"
            self.manifest.warnings.append(warning("W-GIT-001", what, "make them readable if jobs need them"))
        commit, shared = self.manifest.checkouts[""].commit, tuple(sorted(self._shared.items()))
        return Snapshot(self._repository, commit, name, self._remapped, shared, self._size)

    def _sources(self, folder: str, prefix: str) -> None:
        found_here = listing(folder)
        if prefix and any(name == ".git" for name, _ in found_here):
            self._add_nested_repository(folder, prefix)
        for name, found in found_here:
            source, path = f"{folder}/{name}", f"{prefix}/{name}" if prefix else name
            if name == ".git":
                continue
            if path in self._ignored_by_git:
                if not self._omits_ignored:
                    self._add_ignored(source, path, found)
            elif stat.S_ISDIR(found.st_mode) and dependencies.is_environment(source):
                self._wholly_ignored.add(path)
                self._add_ignored(source, path, found)
            else:
                self._add(source, path, found, self._sources)

    def _add(self, source: str, path: str, found: os.stat_result, visit: Visit) -> None:
        entries, mode = self.manifest.entries, found.st_mode
        try:
            if stat.S_ISREG(mode):
                entries[path] = (mode & ~0o7000, self._blob(source, found), found.st_mtime_ns)
            elif stat.S_ISLNK(mode):
                entries[path] = (LINK, target := os.readlink(source), 0)
                if not self._remapped and Path(target).is_relative_to(self._top):
                    self.manifest.relocated.add(path)
            elif stat.S_ISDIR(mode) and source not in self._left_out:
                entries[path] = (mode_of(found), "", 0)
                self._pending.append((visit, source, path))
        except FileNotFoundError:
            return
        except PermissionError:
            self._unreadable.append(path)
            return
        self._size += max(found.st_size + -found.st_size % _BLOCK_BYTES, _BLOCK_BYTES)

    def _blob(self, source: str, found: os.stat_result) -> str:
        known, mark = self._known.get(source), mark_of(found)
        if not known or known[0] != mark:
            self._require_room(found.st_size)
            with open_file(source) as file:
                known = (mark, self._blobs.add(file))
            # It could be written again within the same tick of the file system's clock, unseen.
            tick_ns = 20_000_000 if found.st_ctime_ns % 1_000_000_000 else 2_000_000_000
            if found.st_ctime_ns > self._started - tick_ns:
                return known[1]
        self.known[source] = known
        return known[1]

    def _require_room(self, size: int) -> None:
        """For the store and for one copy. Finding out by filling the disk would harm other work."""
        self._room -= 2 * size
        if self._room < 0:
            what = f"{self._top} is too large to copy into the space that is free in {self._home.root}"
            raise MurError("E-STO-004", what, "free some, or move large files into an ignored folder")

    def _add_text(self, path: str, content: bytes) -> None:
        self.manifest.entries[path] = (_FILE, self._blobs.add_bytes(content), 0)

    def _add_ignored(self, source: str, path: str, found: os.stat_result) -> None:
        self.manifest.ignored.add(path)
        large = path in self._wholly_ignored and path.isprintable() and not dependencies.is_small(source)
        if not large or self._home.root.is_relative_to(source):
            self._add(source, path, found, self._ignored_files)
            return
        self._shared[path] = Path(source)
        self.manifest.entries[path] = (mode_of(found), "", 0)
        if not self._remapped and not dependencies.starts_empty(source):
            self._pending.append((self._links, source, path))

    def _ignored_files(self, folder: str, prefix: str) -> None:
        for name, found in listing(folder):
            self._add_ignored(f"{folder}/{name}", f"{prefix}/{name}", found)

    def _links(self, folder: str, prefix: str) -> None:
        with os.scandir(folder) as entries:
            if any(number > _MOST_LINKS for number, _ in enumerate(entries)):
                self.manifest.entries[prefix] = (LINK, folder, 0)
                return
        for name, found in listing(folder):
            source, path = f"{folder}/{name}", f"{prefix}/{name}"
            self.manifest.ignored.add(path)
            match dependencies.treatment(folder, name, found):
                case "link":
                    self.manifest.entries[path] = (LINK, source, 0)
                case "enter":
                    self._add(source, path, found, self._links)
                case "copy":
                    self._add(source, path, found, self._links)
                    if path in self.manifest.entries:
                        self.manifest.relocated.add(path)

    def _add_nested_repository(self, folder: str, path: str) -> None:
        try:
            repository = Repository.around(Path(folder))
        except MurError:
            return
        if str(repository.top) == folder:
            self._add_checkout(repository, path)

    def _add_checkout(self, repository: Repository, path: str) -> None:
        described = describe_checkout(self._home, repository, self._blobs, branch=self._branch)
        self.manifest.checkouts[path] = described.checkout
        self.manifest.warnings += described.warnings
        self._ignored_by_git |= {joined(path, each) for each in described.ignored}
        self._wholly_ignored |= {joined(path, each) for each in described.wholly_ignored}
        if repository.exists:
            self._add_git_folder(repository, joined(path, ".git"))

    def _add_git_folder(self, repository: Repository, path: str) -> None:
        pointer, git_dir = repository.top / ".git", repository.git_dir
        # A submodule's is copied with its parent's.
        with_parent = git_dir.is_relative_to(self._top) and in_git_folder(os.path.relpath(git_dir, self._top))
        if pointer.is_file() and with_parent and not repository.own_dir:
            self._add_text(path, os.fsencode(f"gitdir: {os.path.relpath(git_dir, repository.top)}\n"))
            return
        self.manifest.entries[path] = (FOLDER, "", 0)
        moved = git_dir != pointer
        self._git_files(
            str(repository.common_dir), path, moved, _OF_ONE_WORKTREE if repository.own_dir else ()
        )
        if repository.own_dir:
            self._git_files(str(repository.own_dir), path, moved)

    def _git_files(self, folder: str, prefix: str, moved: bool = False, skip: tuple[str, ...] = ()) -> None:
        found_here = dict(listing(folder))
        is_git_dir = prefix.endswith(".git") or {"HEAD", "objects", "config"} <= found_here.keys()
        for name, found in found_here.items():
            source, path = f"{folder}/{name}", f"{prefix}/{name}"
            if (
                name.endswith((".lock", ".sample"))
                or name in skip
                or (is_git_dir and name in _ONLY_THE_USERS)
            ):
                continue
            if (
                name == "objects"
                and (is_git_dir or prefix.endswith(("/lfs", "/annex")))
                and os.path.isdir(source)
            ):
                self._share_objects(source, path, borrowed=is_git_dir)
            elif is_git_dir and name in ("config", "config.worktree") and stat.S_ISREG(found.st_mode):
                with open_file(source) as file:
                    self._add_text(path, file.read() + _COPYS_CONFIG + _OWN_FILES_CONFIG * moved)
            else:
                self._add(source, path, found, self._git_files)

    def _share_objects(self, source: str, path: str, *, borrowed: bool) -> None:
        self._shared[path] = real = Path(source).resolve()
        self.manifest.entries[path] = (FOLDER, "", 0)
        # git-lfs follows git's alternates to its own objects.
        if borrowed and not self._remapped:
            self.manifest.entries[f"{path}/info"] = (FOLDER, "", 0)
            self._add_text(f"{path}/info/alternates", c_quoted(str(real)) + b"\n")
