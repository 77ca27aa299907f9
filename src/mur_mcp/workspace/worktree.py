"""The records of a workspace, and where a job finds it."""

import os
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox import View
from mur_mcp.workspace.files import short_hash
from mur_mcp.workspace.git import Repository


@dataclass(frozen=True)
class Changes:
    """What a saved workspace holds."""

    branch: str | None
    diffstat: str
    # Ignored files that were written, in a few words.
    ignored: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Placement:
    """What a sandbox needs to run in a copy."""

    work: Path
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    closed: tuple[Path, ...] = ()
    views: tuple[View, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    # The folders that count towards workdir_max_bytes, and how much of them the job was given.
    measured: tuple[Path, ...] = ()
    given_bytes: int = 0
    # For the reader of a job that failed.
    advice: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The user's project at one moment. Without an `id` it is an earlier release's, and only a commit."""

    repository: Repository
    commit: str = ""
    id: str = ""
    # Whether its copies are shown at the project's own path.
    remapped: bool = False
    # The folders that are too large to copy: each one's path in the project, and where it really is.
    shared: tuple[tuple[str, Path], ...] = ()
    size: int = 0


@dataclass(frozen=True)
class WorktreePlan:
    """The workspace that a job is to get. With no branch, it is `isolation: copy`."""

    # Jobs with the same key and project start from the same snapshot.
    key: str
    branch: str | None
    # Set when the job has had a workspace before.
    base: Snapshot | None = None
    follows: tuple["Worktree", ...] = ()


@dataclass(frozen=True)
class Worktree:
    """A job's or a fleet's copy of a project, and the changes made in it, kept in the folder `owner`."""

    base: Snapshot
    # Empty for `isolation: copy`.
    branch: str
    owner: Path
    cwd: Path | None = None
    # The project and the owner of each workspace whose changes it starts from.
    follows: tuple[tuple[Path, Path], ...] = ()

    @property
    def project(self) -> Path:
        return self.base.repository.top

    @property
    def root(self) -> Path:
        return JobFolder(self.owner).work

    @property
    def open_marker(self) -> Path:
        """Exists while `root` may hold work that is nowhere else."""
        return self.owner / "worktree.open"

    @property
    def lock(self) -> Path:
        return self.owner / "worktree.lock"

    @property
    def layers(self) -> Path:
        return self.owner / "layers"

    def layer(self, folder: str) -> Path:
        """Takes the writes to a shared folder."""
        return self.layers / short_hash(self.project / folder) / "upper"

    def counterpart(self, path: Path) -> Path:
        """Where a job finds what the user has at `path`."""
        if self.base.remapped or path.is_relative_to(self.root) or not path.is_relative_to(self.project):
            return path
        return self.root / path.relative_to(self.project)

    def placement(self, cwd: Path) -> Placement:
        seen_at, base = self.counterpart(self.project), self.base
        shared = {path: source for path, source in base.shared if _is_real_folder(source)}
        git_folder = (seen_at / ".git",) if _is_real_folder(self.root / ".git") else ()
        work, measured = self.counterpart(cwd), (self.root, self.layers)
        if base.remapped:
            overlays = [
                View(self.project / path, source, self.layer(path))
                for path, source in shared.items()
                if _is_real_folder(self.root / path)
            ]
            views = (View(self.project, self.root), *overlays)
            return Placement(work, (seen_at,), git_folder, (), views, (), measured, base.size)
        # Closing a repository that is the home folder would close the toolchains too.
        closed = (self.cwd or cwd) if Path.home().resolve().is_relative_to(self.project) else self.project
        search = [str(self.counterpart(Path(folder))) if folder else "" for folder in os.get_exec_path()]
        env = (("PATH", os.pathsep.join(search)),) if search != os.get_exec_path() else ()
        advice = (
            f"This job's copy had another path. {closed} is closed to it, so whatever points there fails, "
            "such as an editable install outside the project. Large ignored folders are read-only or empty."
        )
        read = (seen_at, *shared.values())
        return Placement(work, read, git_folder, (closed,), (), env, measured, base.size, advice)


def _is_real_folder(path: Path) -> bool:
    """A job may have put a link in its place."""
    return path.is_dir() and os.path.realpath(path) == str(path)
