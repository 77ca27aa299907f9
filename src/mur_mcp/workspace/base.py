"""What a run's copies start from: the project's snapshot, with the parts that a scan leaves out filled in.

Each repository gets a git folder of its own. Large ignored folders are shared with the original, by an
overlay. Where there is none, their packages are linked one by one, read-only, and what leads back to the
project's sources (an editable install, a workspace's link, a script's first line) is copied and made to lead
to the copy.
"""

import os
import re
import shutil
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mur_mcp.config.capabilities import DenyList
from mur_mcp.config.home import Home
from mur_mcp.errors import quoted, warning
from mur_mcp.files import locked, real
from mur_mcp.workspace.branch import with_branch_start
from mur_mcp.workspace.changes import Base, cache_around, few, hold, load_kept, store_kept
from mur_mcp.workspace.git import Repository, c_quoted
from mur_mcp.workspace.guard import with_filters
from mur_mcp.workspace.snapshot import (
    BLOCK_BYTES,
    FOLDER,
    LINK,
    UNKEPT,
    ProjectScanner,
    Scanner,
    Snapshot,
    Stats,
    Version,
    Writes,
    in_git_folder,
    is_environment,
    is_file,
    joined,
    list_folder,
    mode_of,
)
from mur_mcp.workspace.store import Contents, open_file, short_hash

_MOST_LINKS, _MOST_COPIED_BYTES = 5000, 1 << 20
BUILD_FOLDERS = re.compile(r"_?build|dist|target|out|obj|coverage|cmake-build-.*|\.(next|nuxt|gradle|vite)")
CACHE_FOLDERS = re.compile(r"__pycache__|\..*cache")
_PACKAGE_FOLDERS = re.compile(r"\.?bin|lib(64)?|(python|pypy)\d.*|site-packages|node_modules|@.*")
_PATH_FILES = re.compile(r".*\.(pth|egg-link)|_+editable_.*|pyvenv\.cfg|\.gitignore|\.package-lock\.json")
# In a copy, git would otherwise read every file again, since their inodes differ from the index's.
_COPYS_CONFIG = b"\n[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"
_OWN_FILES_CONFIG = b"\tbare = false\n\tworktree = ..\n"
_ONLY_THE_USERS = ("worktrees", "commondir", "gitdir", "locked", "gc.pid")
_OF_ONE_WORKTREE = ("HEAD", "index", "modules", "config.worktree", "logs", "sequencer")


def base_file(contents: Contents, name: str) -> Path:
    return contents.folder / f"bases/{name}.json"


@dataclass(frozen=True)
class Wanted:
    """The base that a job asks for. The first who asks with a key takes it."""

    key: str
    holder: Path
    branch: bool
    remapped: bool
    # When the call was made. What changed after that and still got in is named.
    called_ns: int
    deny: tuple[str, ...]


def shared_base(contents: Contents, home: Home, project: Path, wanted: Wanted) -> Base:
    file = base_file(contents, short_hash(wanted.key, wanted.branch, wanted.remapped))
    hold(contents.folder, wanted.holder)
    file.parent.mkdir(exist_ok=True)
    with locked(file.with_suffix(".lock")):
        if file.exists():
            return load_kept(file, Base)
        base = _Furnisher(contents, home, project, wanted).base(file.stem)
        contents.flush()
        store_kept(file, base)
        return base


class _BaseScanner(ProjectScanner):
    """Also finds what changed since the call, and links that would lead from a copy back into the project."""

    def __init__(self, contents: Contents, home: Home, project: Path, wanted: Wanted) -> None:
        super().__init__(contents, home, project, "project")
        self.absolute_links: list[str] = []
        self.late: set[str] = set()
        self._remapped, self._called_ns = wanted.remapped, wanted.called_ns or time.time_ns()

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        files, folders = super().listed(folder)
        late = [joined(folder, name) for name, found in files.items() if found.st_ctime_ns > self._called_ns]
        # Of a file that was removed, only its folder's time tells.
        is_late = os.lstat(f"{self.root}/{folder}").st_mtime_ns > self._called_ns
        self.late.update(late or [f"{folder or '.'}/"] * is_late)
        links = () if self._remapped else [name for name in files if stat.S_ISLNK(files[name].st_mode)]
        for name in links:
            with suppress(OSError):
                if Path(self.root, folder, name).readlink().is_relative_to(self.root):
                    self.absolute_links.append(joined(folder, name))
        return files, folders

    def read(self, path: str, found: os.stat_result, folder: int) -> Version | None:
        entry = super().read(path, found, folder)
        if os.lstat(path.rpartition("/")[2], dir_fd=folder).st_ctime_ns > self._called_ns:
            self.late.add(path)
        return entry


class _GitFolderScanner(Scanner):
    """Scans a git folder without its objects, its locks and its other worktrees."""

    def __init__(self, contents: Contents, git_dir: Path, skipped: tuple[str, ...] = ()) -> None:
        super().__init__(contents, git_dir, f"git {short_hash(git_dir, skipped)}")
        # Its own is "", and each submodule has one.
        self.git_dirs = {""}
        self.objects: list[str] = []
        self._skipped = skipped

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        files, folders = super().listed(folder)
        if "objects" in files and os.path.isdir(f"{self.root}/{folder}/objects"):
            folders["objects"] = files.pop("objects")
        if {"HEAD", "config"} <= files.keys() and "objects" in folders:
            self.git_dirs.add(folder)
        skipped = _ONLY_THE_USERS * (folder in self.git_dirs) + self._skipped * (not folder)
        for listing in (files, folders):
            for name in [name for name in listing if name in skipped or name.endswith((".lock", ".sample"))]:
                del listing[name]
        return files, folders

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        folder, _, name = path.rpartition("/")
        if name == "objects" and (folder in self.git_dirs or f"/{folder}".endswith(("/lfs", "/annex"))):
            self.objects.append(path)
            return Version(UNKEPT)
        return Version(mode_of(found))


class _Furnisher:
    """Makes one Base."""

    def __init__(self, contents: Contents, home: Home, project: Path, wanted: Wanted) -> None:
        self._contents, self._home, self._top, self._remapped = contents, home, project, wanted.remapped
        self._wanted, self._scanner = wanted, _BaseScanner(contents, home, project, wanted)
        self._writes: Writes = {}
        self._shared: dict[str, Path] = {}
        self._relocated: list[str] = []

    def base(self, name: str) -> Base:
        scanner, checkouts = self._scanner, {}
        snapshot, warnings = scanner.scan(), list[str]()
        denied = DenyList(self._wanted.deny, self._top)
        for path, checkout in scanner.checkouts.items():
            trusted = with_filters(self._home, checkout)
            checkouts[path] = with_branch_start(
                trusted, self._home, self._contents, denied, commit=self._wanted.branch
            )
            if checkout.repository.exists:
                self._add_git_folder(checkout.repository, joined(path, ".git"))
        for path, mode in scanner.large.items():
            self._shared[path], self._writes[path] = self._top / path, Version(mode)
            if not self._remapped and not _starts_empty(f"{self._top}/{path}"):
                self._add_links(path)
        if scanner.unreadable:
            names = ", ".join(map(quoted, scanner.unreadable[:8]))
            what = f"the copy lacks {len(scanner.unreadable)} unreadable paths: {names}"
            warnings.append(warning("W-GIT-001", what, "make them readable if jobs need them"))
        if late := [path for path in sorted(scanner.late) if not cache_around(path)]:
            what = f"{few(late)} changed while the snapshot was being taken, so the jobs may see that"
            warnings.append(warning("W-GIT-001", what, "run them again if it matters"))
        return Base(
            name,
            self._wanted.holder,
            snapshot.edited(self._writes).id,
            checkouts,
            self._remapped,
            dict(sorted(self._shared.items())),
            tuple(scanner.ignored),
            (*scanner.absolute_links, *self._relocated),
            scanner.size + sum(BLOCK_BYTES + entry.size for entry in self._writes.values() if entry),
            tuple(warnings),
        )

    def _add_text(self, path: str, content: bytes) -> None:
        self._writes[path] = Version(stat.S_IFREG | 0o644, self._contents.add_bytes(content), 0, len(content))

    def _add_git_folder(self, repository: Repository, path: str) -> None:
        pointer, git_dir = repository.top / ".git", repository.git_dir
        # A submodule's is copied with its parent's.
        with_parent = git_dir.is_relative_to(self._top) and in_git_folder(os.path.relpath(git_dir, self._top))
        if pointer.is_file() and with_parent and not repository.own_dir:
            self._add_text(path, os.fsencode(f"gitdir: {os.path.relpath(git_dir, repository.top)}\n"))
            return
        self._writes[path] = Version(FOLDER)
        moved = git_dir != pointer
        if not repository.own_dir:
            self._add_git_files(repository.common_dir, path, moved)
            return
        self._add_git_files(repository.common_dir, path, moved, _OF_ONE_WORKTREE)
        self._add_git_files(repository.own_dir, path, moved, ("reftable",))
        if f"{path}/reftable" in self._writes:
            self._add_reftables(repository, f"{path}/reftable")

    def _add_reftables(self, repository: Repository, path: str) -> None:
        """A linked worktree's HEAD is in tables of its own. Git puts it in a copy of the shared ones."""
        branch = repository.git("symbolic-ref", "--quiet", "HEAD", accept=(0, 1))
        with repository.scratch(repository.top, self._contents.folder, {}) as git:
            git_dir = Path(git.env["GIT_DIR"])
            shutil.copytree(
                repository.common_dir / "reftable",
                git_dir / "reftable",
                ignore=shutil.ignore_patterns("*.lock"),
            )
            with (git_dir / "config").open("a") as config:
                config.write("refstorage = reftable\n")
            if branch:
                git("symbolic-ref", "HEAD", branch)
            else:
                git("update-ref", "--no-deref", "HEAD", repository.git("rev-parse", "HEAD"))
            self._writes[path] = Version(FOLDER)
            for table in (git_dir / "reftable").iterdir():
                self._add_text(f"{path}/{table.name}", table.read_bytes())

    def _add_git_files(self, git_dir: Path, path: str, moved: bool, skipped: tuple[str, ...] = ()) -> None:
        scanner = _GitFolderScanner(self._contents, git_dir, skipped)
        snapshot = scanner.scan()
        self._scanner.size += scanner.size
        for name, entry in snapshot.names_in("").items():
            # A linked worktree's own refs lie among the shared ones.
            if name == "refs" and f"{path}/refs" in self._writes:
                own = Snapshot(self._contents).differences(entry.content)
                self._writes |= {f"{path}/refs/{ref}": new for ref, _, new in own if is_file(new)}
            else:
                self._writes[f"{path}/{name}"] = entry
        for folder in scanner.git_dirs:
            for name in (joined(folder, "config"), joined(folder, "config.worktree")):
                if (config := snapshot.at(name)) and is_file(config):
                    added = _COPYS_CONFIG + _OWN_FILES_CONFIG * (moved and not folder)
                    self._add_text(f"{path}/{name}", self._contents.read(config.content) + added)
        for name in scanner.objects:
            self._shared[f"{path}/{name}"] = source = real(git_dir / name)
            self._writes[f"{path}/{name}"] = Version(FOLDER)
            # git-lfs follows git's alternates to its own objects.
            if name.rpartition("/")[0] in scanner.git_dirs and not self._remapped:
                self._add_text(f"{path}/{name}/info/alternates", c_quoted(str(source)) + b"\n")

    def _add_links(self, path: str) -> None:
        pending = [path]
        while pending:
            source = f"{self._top}/{(prefix := pending.pop())}"
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if len(os.listdir(source)) > _MOST_LINKS:
                    self._writes[prefix] = Version(LINK, source)
                    continue
                files, folders = list_folder(source)
                for name, found in (files | folders).items():
                    match _treatment(source, name, found):
                        case "link":
                            self._writes[f"{prefix}/{name}"] = Version(LINK, f"{source}/{name}")
                        case "enter":
                            self._writes[f"{prefix}/{name}"] = Version(mode_of(found))
                            pending.append(f"{prefix}/{name}")
                        case "copy":
                            self._add_relocated(f"{prefix}/{name}", found)

    def _add_relocated(self, path: str, found: os.stat_result) -> None:
        with suppress(FileNotFoundError, PermissionError):
            if stat.S_ISLNK(found.st_mode):
                self._writes[path] = Version(LINK, os.readlink(self._top / path))
            else:
                with open_file(self._top / path) as file:
                    content = self._contents.add(file)
                self._writes[path] = Version(mode_of(found), content, found.st_mtime_ns, found.st_size)
            self._relocated.append(path)


def _starts_empty(folder: str) -> bool:
    """A build must be able to write its output, which was made from the original's sources anyway."""
    name = os.path.basename(folder)
    built = BUILD_FOLDERS.fullmatch(name) or CACHE_FOLDERS.fullmatch(name)
    marked = any(os.path.exists(f"{folder}/{mark}") for mark in ("CACHEDIR.TAG", "CMakeCache.txt"))
    return bool(built or marked) and not is_environment(folder)


def _treatment(folder: str, name: str, found: os.stat_result) -> Literal["link", "copy", "enter", "omit"]:
    if stat.S_ISLNK(found.st_mode):
        return "copy"
    if stat.S_ISDIR(found.st_mode):
        if CACHE_FOLDERS.fullmatch(name) or name.startswith(".vite"):
            return "omit"
        holds_packages = not folder.endswith(("/site-packages", "/node_modules"))
        entered = name.startswith(("@", ".bin")) or (
            holds_packages and (_PACKAGE_FOLDERS.fullmatch(name) or is_environment(f"{folder}/{name}"))
        )
        return "enter" if entered else "link"
    names_paths = _PATH_FILES.fullmatch(name) or folder.endswith(("/bin", "/.bin"))
    return "copy" if names_paths and found.st_size <= _MOST_COPIED_BYTES else "link"
