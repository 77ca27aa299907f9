"""A private checkout for a job or a fleet, whose changes end up on a branch of the caller's repository.

It is a repository of its own that borrows the caller's objects. A linked worktree would need the
caller's .git to be writable, hooks and config included.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mur_mcp.session.disk_usage import entries
from mur_mcp.session.records.folder import JobFolder, remove_tree
from mur_mcp.session.workspace.git import Git, Repository


@dataclass(frozen=True)
class Changes:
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
    views: tuple[Any, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    # The folders that count towards workdir_max_bytes, and how much of them the job was given.
    measured: tuple[Path, ...] = ()
    given_bytes: int = 0
    # For the reader of a job that failed.
    advice: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The caller's files as a commit, uncommitted ones included."""

    repository: Repository
    commit: str

    @classmethod
    def take(cls, cwd: Path, scratch: Path) -> "Snapshot":
        repository = Repository.around(cwd)
        head = repository.git.commit_of("HEAD")
        with repository.scratch(repository.top, scratch) as git:
            return cls(repository, _commit_files(git, head, "Uncommitted changes when the run began"))


@dataclass(frozen=True)
class WorktreePlan:
    # Jobs with the same key and cwd start from the same snapshot.
    key: str
    branch: str | None
    # Set when the job has had a worktree before.
    base: Snapshot | None = None
    follows: tuple["Worktree", ...] = ()


@dataclass(frozen=True)
class Worktree:
    base: Snapshot
    branch: str
    owner: Path

    @property
    def root(self) -> Path:
        return JobFolder(self.owner).work

    @property
    def project(self) -> Path:
        return self.base.repository.top

    def placement(self, cwd: Path) -> Placement:
        # The old callers pass a path in the copy.
        work = cwd if cwd.is_relative_to(self.root) else self.counterpart(cwd)
        read = (self.root, self.base.repository.common_dir / "objects")
        return Placement(work, read, (self.root / ".git",), measured=(self.root,))

    @property
    def _open_marker(self) -> Path:
        return self.owner / "worktree.open"

    def counterpart(self, cwd: Path) -> Path:
        return self.root / cwd.relative_to(self.project) if cwd.is_relative_to(self.project) else cwd

    def open(self, cwd: Path) -> None:
        """Checks out the branch's tip, or the base. A checkout that was never saved is used as it is."""
        repository = self.base.repository
        with self._locked():
            if not self._open_marker.exists():
                remove_tree(self.root)
                self.root.mkdir()
                repository.init_borrower(self.root, bare=False)
                git = Git(self.root, (("GIT_CONFIG_GLOBAL", "/dev/null"),))
                git("checkout", "--quiet", "-b", self.branch, self._tip())
                self.counterpart(cwd).mkdir(parents=True, exist_ok=True)
                self._open_marker.touch()

    def save(self) -> Changes:
        """Commits the files to the branch, writes the diff and removes the checkout. Safe to repeat."""
        repository, base = self.base.repository, self.base.commit
        with self._locked():
            if self._open_marker.exists():
                _remove_git_folders(self.root)
                with repository.scratch(self.root, self.owner) as git:
                    commit = _commit_files(git, self._tip(), f"Changes from {self.branch}")
                if commit != base:
                    repository.git("update-ref", "--no-deref", f"refs/heads/{self.branch}", commit)
                self._open_marker.unlink()
            remove_tree(self.root)
            tip = self._tip()
            with repository.scratch(self.owner, self.owner) as git:
                git("diff", "--binary", f"--output={JobFolder(self.owner).diff}", base, tip)
                diffstat = git("diff", "--shortstat", base, tip).strip()
        return Changes(self.branch if tip != base else None, diffstat or "no changes")

    def _tip(self) -> str:
        return self.base.repository.git.commit_of(f"refs/heads/{self.branch}") or self.base.commit

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Any server may save what a dead one left.
        with (self.owner / "worktree.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _remove_git_folders(root: Path) -> None:
    """Git would record a nested repository as a bare pointer, and its files would be lost."""
    for entry in entries(root):
        if entry.name == ".git":
            remove_tree(Path(entry)) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)


def _commit_files(git: Git, parent: str | None, message: str) -> str:
    """A commit of the files as they are, or `parent` if they equal it."""
    if parent:
        git("read-tree", parent)
    # To see whether a submodule changed, git would run inside it, under its config.
    staged = (line.split("\t", 1) for line in git("ls-files", "--stage", "-z").split("\0") if line)
    submodules = [f":(exclude,literal){path}" for mode, path in staged if mode.startswith("160000")]
    git("add", "--all", "--ignore-errors", "--", ".", *submodules, accept=(0, 1))
    tree = git("write-tree")
    if parent and tree == git("rev-parse", f"{parent}^{{tree}}"):
        return parent
    return git("commit-tree", tree, "-m", message, *(("-p", parent) if parent else ()))
