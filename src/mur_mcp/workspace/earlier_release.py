"""Worktrees of the first release, which were plain checkouts of a commit and kept their work on a branch."""

import os
import stat
from pathlib import Path

from mur_mcp.errors import warning
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.branch import Branch
from mur_mcp.workspace.changes import Change, ChangeSet, Step, blobs_folder
from mur_mcp.workspace.checkouts import commit_index, stage
from mur_mcp.workspace.diff import write_diff
from mur_mcp.workspace.files import FOLDER, LINK, Blobs, Version, walk_own
from mur_mcp.workspace.git import Git
from mur_mcp.workspace.worktree import Changes, Worktree

_GITLINK = 0o160000


def adopt(worktree: Worktree) -> None:
    """Saves a checkout that was left open, and records its branch's changes as they are recorded today."""
    if ChangeSet.exists(worktree.owner) and not worktree.open_marker.exists():
        return
    repository, base, owner = worktree.base.repository, worktree.base.commit, worktree.owner
    branch = Branch.find(repository, worktree.branch)
    name, tip = (worktree.branch, branch.parent) if branch.parent else (None, base)
    if worktree.open_marker.exists() and (commit := _commit_checkout(worktree, tip)) != tip:
        branch.move_to(commit)
        name, tip = branch.name, commit
    blobs, diff = Blobs(blobs_folder(owner)), JobFolder(owner).diff
    if tip == base and diff.exists() and diff.stat().st_size:
        lost = warning("W-GIT-001", f"the branch {worktree.branch} is gone", f"run: git apply {diff}")
        changes = ChangeSet(summary=Changes(None, "no changes", warnings=(lost,)))
    else:
        with repository.scratch(repository.top, owner, {}) as git:
            paths = _changes_between(git, base, tip, blobs) if tip != base else {}
        summary = Changes(name, write_diff(paths, blobs, diff))
        changes = ChangeSet(paths, dict.fromkeys(paths, tip), summary)
    changes.store(owner, blobs)
    worktree.open_marker.unlink(missing_ok=True)
    remove_tree(worktree.root)


def _commit_checkout(worktree: Worktree, parent: str) -> str:
    # Git would record a nested repository as a bare pointer, and its files would be lost.
    for path in [path for path in walk_own(worktree.root) if os.path.basename(path) == ".git"]:
        place = Path(worktree.root, path)
        remove_tree(place) if place.is_dir() and not place.is_symlink() else place.unlink(missing_ok=True)
    repository = worktree.base.repository
    ignores = repository.git("config", "--path", "core.excludesFile", accept=(0, 1))
    with repository.scratch(
        worktree.root, worktree.owner, {"core.excludesFile": ignores} if ignores else {}
    ) as git:
        git("read-tree", parent)
        fields = git.fields("diff-files", "-z", "--name-status", "--ignore-submodules")
        changed = dict(zip(fields[1::2], fields[::2], strict=True))
        removed = [path for path, status in changed.items() if status == "D"]
        others = git.fields("ls-files", "-z", "--others", "--exclude-standard")
        stage(git, removed, [path for path, status in changed.items() if status != "D"] + others)
        return commit_index(git, parent, f"Changes from {worktree.branch}")


def _changes_between(git: Git, base: str, tip: str, blobs: Blobs) -> dict[str, Change]:
    fields = git.fields("diff-tree", "-r", "-t", "-z", base, tip)
    # A file that became a folder is listed twice.
    sides: dict[str, list[Version | None]] = {}
    for line, path in zip(fields[::2], fields[1::2], strict=True):
        *modes, before, after, _ = line[1:].split()
        for side, name in enumerate((before, after)):
            if version := _version(git, path, int(modes[side], 8), name, blobs):
                sides.setdefault(path, [None, None])[side] = version
    return {path: Change(before, (Step(tip, after),)) for path, (before, after) in sides.items()}


def _version(git: Git, path: str, mode: int, name: str, blobs: Blobs) -> Version | None:
    if mode in (0, _GITLINK):
        return None
    if stat.S_ISDIR(mode):
        return Version(FOLDER)
    if stat.S_ISLNK(mode):
        return Version(LINK, git("cat-file", "blob", name))
    # With the line endings that its checkout had.
    content = blobs.add_bytes(git.run("cat-file", "--filters", f"--path={path}", name).stdout)
    return Version(mode, content, os.stat(blobs.path(content)).st_mtime_ns)
