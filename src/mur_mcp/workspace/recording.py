"""Turning what a job touched in its copy into changes."""

import os
import stat
from collections import defaultdict

from mur_mcp.workspace.changes import Change, Step
from mur_mcp.workspace.checkouts import ignored_among
from mur_mcp.workspace.copy import Copy, Touched
from mur_mcp.workspace.files import (
    LINK,
    Blobs,
    Version,
    in_git_folder,
    is_folder,
    mode_of,
    open_file,
    parents,
    same,
)
from mur_mcp.workspace.git import Git
from mur_mcp.workspace.manifest import Manifest, joined, within
from mur_mcp.workspace.worktree import Worktree

_NAMED_IGNORED = 6


class Recorder:
    """Adds one attempt's steps to `changes`, which holds those that the copy started from."""

    def __init__(
        self, worktree: Worktree, manifest: Manifest, changes: dict[str, Change], blobs: Blobs
    ) -> None:
        self._worktree, self._manifest, self._changes, self._blobs = worktree, manifest, changes, blobs
        self._author = os.urandom(6).hex()
        self._shared = {path for path, _ in worktree.base.shared}
        # A job's commits, refs and config are its own affair.
        self._git_folders = tuple(f"{joined(path, '.git')}/" for path in manifest.checkouts)

    def record(self, copy: Copy, touched: Touched) -> None:
        present = {path: found for path, found in touched.present.items() if self._is_kept(path, found)}
        absent = {path for path in self._changes if not copy.holds(path, touched)}
        gone = touched.gone | absent | (touched.present.keys() - present.keys())
        gone -= self._left_out_by_git(touched.present)
        ignored = self._ignored_among_new(present)
        for path, found in present.items():
            is_ignored = path in ignored or self._was_ignored(path)
            self._note(path, self._version(path, found, is_ignored), is_ignored)
        for path in gone:
            if not f"{path}/".startswith(self._git_folders):
                self._note(path, None, self._was_ignored(path))

    def _is_kept(self, path: str, found: os.stat_result) -> bool:
        if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            # Git would wait for ever at a pipe called .gitignore.
            if path.endswith((".gitignore", ".gitattributes")):
                os.unlink(place := f"{self._worktree.root}/{path}")
                os.close(os.open(place, os.O_CREAT | os.O_EXCL))
            return False
        return not f"{path}/".startswith(self._git_folders)

    def _left_out_by_git(self, touched: dict[str, os.stat_result]) -> set[str]:
        """A job that narrows its sparse checkout has deleted nothing."""
        if not {".git/info/sparse-checkout", ".git/index"} <= touched.keys():
            return set()
        root = self._worktree.root
        with self._manifest.checkouts[""].git_on(root, self._worktree.owner) as git:
            jobs_index = Git(root, {**git.env, "GIT_INDEX_FILE": str(root / ".git/index")})
            left_out = {line[2:] for line in jobs_index.fields("ls-files", "-t", "-z") if line[0] == "S"}
        return left_out | {folder for path in left_out for folder in parents(path)}

    def _was_ignored(self, path: str) -> bool:
        if path in self._changes:
            return self._changes[path].ignored
        return path in self._manifest.ignored or in_git_folder(path)

    def _ignored_among_new(self, present: dict[str, os.stat_result]) -> set[str]:
        """By the ignore files as the job left them."""
        manifest, ignored = self._manifest, set()
        new = [path for path in present if path not in manifest.entries and path not in self._changes]
        unclear = defaultdict(list)
        for path in new:
            holder = manifest.checkout_of(path)
            if in_git_folder(path) or self._is_set_apart(path, holder):
                ignored.add(path)
            else:
                unclear[holder].append(within(holder, path))
        for holder, paths in unclear.items():
            with manifest.checkouts[holder].git_on(self._worktree.root / holder, self._worktree.owner) as git:
                ignored.update(joined(holder, path) for path in ignored_among(git, paths))
        # A new folder with nothing but ignored files in it goes with them.
        holds_ignored, holds_source = set[str](), set[str]()
        for path in sorted(new, reverse=True):
            if path in holds_ignored and path not in holds_source:
                ignored.add(path)
            (holds_ignored if path in ignored else holds_source).add(path.rpartition("/")[0])
        return ignored

    def _is_set_apart(self, path: str, holder: str) -> bool:
        """In a shared folder, or in a submodule that the user has not checked out."""
        submodules = self._manifest.checkouts[holder].submodules
        return any(
            folder in self._shared or (len(folder) > len(holder) and within(holder, folder) in submodules)
            for folder in parents(path)
        )

    def _version(self, path: str, found: os.stat_result, ignored: bool) -> Version:
        place = f"{self._worktree.root}/{path}"
        if stat.S_ISDIR(found.st_mode):
            return Version(mode_of(found))
        if stat.S_ISLNK(found.st_mode):
            return Version(LINK, os.readlink(place))
        if ignored:
            return Version(mode_of(found), self._blobs.add_unread(place, found), found.st_mtime_ns)
        with open_file(place) as file:
            return Version(mode_of(found), self._blobs.add(file), found.st_mtime_ns)

    def _note(self, path: str, version: Version | None, ignored: bool) -> None:
        earlier = self._changes.get(path) or Change(self._manifest.version(path), (), ignored)
        if not same(version, earlier.after if earlier.steps else earlier.before):
            self._changes[path] = earlier.then(Step(self._author, version))


def ignored_summary(worktree: Worktree, manifest: Manifest, changes: dict[str, Change]) -> str | None:
    """The outermost ignored paths that were written in."""
    ignored = manifest.ignored | {path for path, change in changes.items() if change.ignored}
    names = {
        f"{path}/"
        for path, _ in worktree.base.shared
        if not in_git_folder(path) and worktree.layer(path).is_dir() and any(worktree.layer(path).iterdir())
    }
    for path, change in changes.items():
        if change.ignored and change.after and not is_folder(change.after):
            folders = [parent for parent in parents(path) if parent in ignored]
            names.add(f"{folders[-1]}/" if folders else path)
    ordered = sorted(names, key=lambda name: (name.endswith("__pycache__/"), name))
    shown = [name[:60] if name.isprintable() else ascii(name[:60]) for name in ordered[:_NAMED_IGNORED]]
    more = f" and {len(names) - _NAMED_IGNORED} more" if len(names) > _NAMED_IGNORED else ""
    return ", ".join(shown) + more or None
