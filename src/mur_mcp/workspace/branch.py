"""Putting a workspace's changes on a branch of the user's repository, and of each changed submodule."""

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass

from mur_mcp.errors import warning
from mur_mcp.workspace.changes import Change, ChangeSet
from mur_mcp.workspace.checkouts import commit_index, stage
from mur_mcp.workspace.files import Blobs, is_folder
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.manifest import Checkout, Manifest, within
from mur_mcp.workspace.worktree import Worktree


@dataclass(frozen=True)
class Branch:
    """The branch that a commit may go on, and the commit that it must follow."""

    repository: Repository
    name: str
    parent: str | None
    exists: bool

    @classmethod
    def find(cls, repository: Repository, wanted: str) -> "Branch":
        """Moving one that is checked out would move the user's HEAD, so the work goes on under a new name."""
        listed = repository.git(
            "for-each-ref", "--format=%(refname) %(objectname) %(worktreepath)", f"refs/heads/{wanted}*"
        )
        known = {fields[0]: fields[1:] for line in listed.split("\n") if (fields := line.split(maxsplit=2))}
        names = (f"{wanted}-{number}" if number > 1 else wanted for number in itertools.count(1))
        taken = list(itertools.takewhile(lambda name: f"refs/heads/{name}" in known, names))
        if not taken:
            return cls(repository, wanted, None, False)
        tip, *checked_out = known[f"refs/heads/{taken[-1]}"]
        if checked_out:
            return cls(repository, f"{wanted}-{len(taken) + 1}", tip, False)
        return cls(repository, taken[-1], tip, True)

    def move_to(self, commit: str) -> None:
        expected = self.parent if self.exists and self.parent else ""
        self.repository.git("update-ref", "--no-deref", f"refs/heads/{self.name}", commit, expected)


class Committer:
    """Commits only the changed paths, on top of what the snapshot recorded, so nothing else can differ."""

    def __init__(self, worktree: Worktree, manifest: Manifest, changes: ChangeSet, blobs: Blobs) -> None:
        self._worktree, self._manifest, self._changes, self._blobs = worktree, manifest, changes, blobs
        self.warnings: list[str] = []

    def commit(self) -> str | None:
        """Returns the project's branch, if there is one."""
        manifest, by_checkout = self._manifest, defaultdict[str, dict[str, Change]](dict)
        for path, change in self._changes.sources().items():
            by_checkout[manifest.checkout_of(path)][path] = change
        pointers: defaultdict[str, dict[str, str]] = defaultdict(dict)
        name = self._changes.summary.branch
        # The innermost first, since its parent records its commit.
        for holder in sorted(manifest.checkouts, reverse=True):
            files = self._worktree.root / holder
            if not (by_checkout[holder] or pointers[holder]) or not _is_reached_directly(str(files)):
                continue
            branch, commit = self._commit_in(holder, by_checkout[holder], pointers[holder])
            parent = manifest.checkout_of(holder)
            if not holder:
                name = branch.name if commit != branch.parent and commit else name
            elif commit and within(parent, holder) in manifest.checkouts[parent].submodules:
                pointers[parent][within(parent, holder)] = commit
        self._changes.committed = {
            path: each.steps[-1].author for path, each in self._changes.sources().items()
        }
        return name

    def _commit_in(
        self, holder: str, changes: dict[str, Change], pointers: dict[str, str]
    ) -> tuple[Branch, str | None]:
        """Returns no commit if there is no branch and no need of one."""
        checkout, wanted = self._manifest.checkouts[holder], self._worktree.branch
        branch = Branch.find(checkout.repository, wanted)
        if branch.parent:
            # The user may have committed there since, and what this attempt left alone stays theirs.
            committed = self._changes.committed
            changes = {
                path: each for path, each in changes.items() if committed.get(path) != each.steps[-1].author
            }
        parent = branch.parent or checkout.commit
        with checkout.git_on(self._worktree.root / holder, self._worktree.owner) as git:
            self._restore_base(git, checkout)
            git("read-tree", parent)
            self._stage(git, holder, changes, pointers)
            commit = commit_index(git, parent, f"Changes from {wanted}")
        if commit == parent:
            return branch, branch.parent
        branch.move_to(commit)
        if branch.parent and not branch.exists:
            what = f"the job's branch is checked out, so its new work went to {branch.name}"
            self.warnings.append(warning("W-GIT-001", what, f"run: git merge {branch.name}"))
        return branch, commit

    def _restore_base(self, git: Git, checkout: Checkout) -> None:
        if checkout.pack and not git.commit_of(checkout.commit):
            with open(self._blobs.path(checkout.pack), "rb") as pack:
                git.run("unpack-objects", "-q", stdin=pack)

    def _stage(self, git: Git, holder: str, changes: dict[str, Change], pointers: dict[str, str]) -> None:
        submodules = self._manifest.checkouts[holder].submodules
        removed, written = [], []
        for path, change in changes.items():
            name = within(holder, path)
            if change.after and not is_folder(change.after):
                written.append(name)
            elif not (change.after and name in submodules):
                removed.append(name)
        stage(git, removed, written)
        if pointers:
            lines = (f"160000 {commit}\t{path}" for path, commit in pointers.items())
            git.fields("update-index", "-z", "--index-info", given=lines)


def _is_reached_directly(folder: str) -> bool:
    """Not if the job removed a submodule, or put a link in its place."""
    return os.path.isdir(folder) and os.path.realpath(folder) == folder
