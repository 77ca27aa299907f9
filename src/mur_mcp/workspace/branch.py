"""The branch of `isolation: worktree`: a change set, exported to the user's repository and its submodules."""

import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from mur_mcp.config.capabilities import DenyList
from mur_mcp.config.home import Home
from mur_mcp.errors import warning
from mur_mcp.workspace.changes import ChangeSet, CopyRecord, Record
from mur_mcp.workspace.git import Checkout, Git, Repository
from mur_mcp.workspace.history import publish, unpack
from mur_mcp.workspace.snapshot import Snapshot, is_folder, joined, parents, within
from mur_mcp.workspace.store import Contents


@dataclass(frozen=True)
class Branch:
    """The branch that a commit may go on, and the commit that it must follow."""

    repository: Repository
    name: str
    parent: str | None
    exists: bool

    @classmethod
    def find(cls, repository: Repository, wanted: str, *, unused: bool = False) -> "Branch":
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
        if checked_out or unused:
            return cls(repository, f"{wanted}-{len(taken) + 1}", tip, False)
        return cls(repository, taken[-1], tip, True)

    def move_to(self, commit: str) -> None:
        expected = self.parent if self.exists and self.parent else ""
        self.repository.git("update-ref", "--no-deref", f"refs/heads/{self.name}", commit, expected)


def checkout_around(path: str, checkouts: Container[str]) -> str:
    return next((folder for folder in parents(path) if folder in checkouts), "")


def with_branch_start(
    checkout: Checkout, home: Home, contents: Contents, denied: DenyList, *, commit: bool
) -> Checkout:
    """Adds its submodules and, for a branch, a commit of HEAD with the user's uncommitted changes."""
    repository = checkout.repository
    has_modules = (repository.top / ".gitmodules").exists()
    if not repository.exists or not (commit or has_modules):
        return checkout
    with checkout.git_on(repository.top, contents.folder, users_index=True) as git:
        staged = git.fields("ls-files", "--stage", "-z") if has_modules else ()
        submodules = tuple(line.partition("\t")[2] for line in staged if line.startswith("160000"))
        checkout = replace(checkout, submodules=submodules)
        if not commit:
            return checkout
        head = repository.git.commit_of("HEAD")
        start = commit_files(git, head, "Uncommitted changes when the run began", home, denied)
        if start == head:
            return replace(checkout, commit=start)
        # No ref holds it yet, so `git gc --prune=now` would take it.
        with tempfile.TemporaryFile(dir=contents.folder) as pack:
            revisions = f"{start}\n^{head}\n" if head else f"{start}\n"
            options = ("--quiet", "--revs", "--stdout", "--window=0", "--missing=allow-any")
            git.run("pack-objects", *options, stdin=revisions.encode(), stdout=pack)
            pack.seek(0)
            return replace(checkout, commit=start, pack=contents.add(pack))


def commit_files(
    git: Git, parent: str | None, message: str, home: Home, denied: DenyList | None = None
) -> str:
    """Goes by the index, so that what a sparse checkout leaves out is not taken as deleted."""
    fields = git.fields("diff-files", "-z", "--name-status", "--ignore-submodules=dirty")
    changed = dict(zip(fields[1::2], fields[::2], strict=True))
    written = [path for path, status in changed.items() if status != "D"]
    written += [
        path for path in git.fields("ls-files", "-z", "--others", "--exclude-standard") if path[-1] != "/"
    ]
    written = [path for path in written if not (denied and denied.closes(f"{git.folder}/{path}", False))]
    store = f"{home.root}/" if home.root.is_relative_to(git.folder) else "\0"
    removed = [path for path, status in changed.items() if status == "D"]
    _stage(git, removed, [path for path in written if _may_be_committed(f"{git.folder}/{path}", store)])
    return _commit_index(git, parent, message)


def _may_be_committed(path: str, store: str) -> bool:
    readable = os.access(path, os.R_OK) or os.path.islink(path) or not os.path.exists(path)
    return readable and not path.startswith(store)


def _stage(git: Git, removed: list[str], written: list[str]) -> None:
    """As `git add` would, but without its look inside submodules, which runs under their config."""
    if removed:
        git.fields("update-index", "--force-remove", "-z", "--stdin", given=removed)
    if written:
        git.fields("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=written)


def _commit_index(git: Git, parent: str | None, message: str) -> str:
    """A commit of the index, or `parent` if it holds the same."""
    tree = git("write-tree", "--missing-ok")
    if parent and tree == git("rev-parse", f"{parent}^{{tree}}"):
        return parent
    return git("commit-tree", tree, "-m", message, *(("-p", parent) if parent else ()))


class Exporter:
    """Commits only the changed paths of the copy at `root`, so nothing else can differ from the base."""

    def __init__(self, record: Record, copy: CopyRecord, root: Path, contents: Contents) -> None:
        self._record, self._copy, self._root, self._contents = record, copy, root, contents
        self.warnings: list[str] = []

    def export(self) -> str | None:
        """Returns the project's branch, if there is one."""
        copy, changes, checkouts = self._copy, self._record.changes, self._copy.base.checkouts
        whole = self._by_checkout(changes)
        # The user may have committed on the branch since, and what this attempt left alone stays theirs.
        new = self._by_checkout(replace(changes, before=copy.exported)) if copy.exported else whole
        pointers: defaultdict[str, dict[str, str]] = defaultdict(dict)
        name = self._record.summary.branch
        # The innermost first, since its parent records its commit.
        for holder in sorted(checkouts, reverse=True):
            files, head = str(self._root / holder), ""
            if history := copy.histories.get(holder):
                unpack(history, checkouts[holder], self._contents)
                publish(history.other_refs(), checkouts[holder], copy.refs_at)
                head = history.head
            # The job may have removed a submodule, or put a link in its place.
            is_there = os.path.isdir(files) and os.path.realpath(files) == files
            if not (is_there and (whole[holder] or new[holder] or pointers[holder] or head)):
                continue
            branch = Branch.find(checkouts[holder].repository, copy.branch)
            last_head, last_tip = copy.tips.get(holder, ("", None))
            if head and (head != last_head or not branch.parent):
                # It starts afresh from the job's own commits, so it must not replace any of the user's.
                if branch.exists and branch.parent != last_tip:
                    branch = Branch.find(branch.repository, copy.branch, unused=True)
                commit = self._commit(holder, head, whole[holder], pointers[holder], is_jobs=True)
            else:
                parent = branch.parent or checkouts[holder].commit
                commit = self._commit(
                    holder, parent, (new if branch.parent else whole)[holder], pointers[holder]
                )
                commit = commit if commit != parent else branch.parent or ""
            if commit and commit != branch.parent:
                self._move(branch, commit)
                copy.tips[holder], name = (head, commit), name if holder else branch.name
            outer = checkout_around(holder, checkouts)
            if holder and commit and within(outer, holder) in checkouts[outer].submodules:
                pointers[outer][within(outer, holder)] = commit
        return name

    def _move(self, branch: Branch, commit: str) -> None:
        branch.move_to(commit)
        if branch.parent and not branch.exists:
            what = (
                f"the job's branch is checked out or has your commits, so its new work went to {branch.name}"
            )
            self.warnings.append(warning("W-GIT-001", what, f"run: git merge {branch.name}"))

    def _by_checkout(self, changes: ChangeSet) -> defaultdict[str, set[str]]:
        found = defaultdict[str, set[str]](set)
        for path in changes.sources(self._contents):
            found[holder := checkout_around(path, self._copy.base.checkouts)].add(within(holder, path))
        return found

    def _commit(
        self, holder: str, parent: str, paths: set[str], pointers: dict[str, str], *, is_jobs: bool = False
    ) -> str:
        """Commits those paths as the job left them. Returns `parent` if it has them so already."""
        checkout, after = (
            self._copy.base.checkouts[holder],
            Snapshot(self._contents, self._record.changes.after),
        )
        with checkout.git_on(self._root / holder, self._contents.folder) as git:
            if checkout.pack and not git.commit_of(checkout.commit):
                with self._contents.open_on_disk(checkout.pack) as pack:
                    git.run("unpack-objects", "-q", stdin=pack)
            git("read-tree", parent)
            if is_jobs:
                fields = git.fields(
                    "diff-tree", "-r", "-z", "--name-status", "--ignore-submodules", checkout.commit, parent
                )
                # One that is in both commits and not among the files is outside a sparse checkout.
                differing = zip(fields[::2], fields[1::2], strict=True)
                paths = paths | {
                    path for how, path in differing if how != "M" or after.at(joined(holder, path))
                }
            entries = {path: after.at(joined(holder, path)) for path in sorted(paths)}
            written = [path for path, entry in entries.items() if entry and not is_folder(entry)]
            removed = [
                p
                for p, entry in entries.items()
                if not entry or (is_folder(entry) and p not in checkout.submodules)
            ]
            _stage(git, removed, written)
            if pointers:
                lines = (f"160000 {commit}\t{path}" for path, commit in pointers.items())
                git.fields("update-index", "-z", "--index-info", given=lines)
            return _commit_index(git, parent, f"Changes from {self._copy.branch}")
