"""Which of a copy's changes an apply brings, and which of them would cost the user uncommitted work."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection

from mur_mcp.workspace.base import BUILD_FOLDERS, CACHE_FOLDERS
from mur_mcp.workspace.branch import checkout_around
from mur_mcp.workspace.changes import Change, CopyRecord, Record, cache_around, few
from mur_mcp.workspace.git import Git
from mur_mcp.workspace.merge import holds
from mur_mcp.workspace.snapshot import (
    LINK,
    Snapshot,
    Version,
    alone,
    in_git_folder,
    is_among,
    is_file,
    is_folder,
    joined,
    parents,
    within,
)
from mur_mcp.workspace.store import Contents
from mur_mcp.workspace.views import renames

_MADE_BY_TOOLS = re.compile(r"node_modules|\.tox|\.nox|.*\.egg-info|.*\.py[co]|\.coverage|\.hypothesis")
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG", "CMakeCache.txt")


def is_rebuilt(path: str, has: Callable[[str], object]) -> bool:
    """Whether an ignored path is a cache, a build or an environment. `has` tells if a path exists."""
    name = path.rpartition("/")[2]
    by_name = any(kind.fullmatch(name) for kind in (BUILD_FOLDERS, CACHE_FOLDERS, _MADE_BY_TOOLS))
    return by_name or bool(cache_around(name)) or any(has(f"{path}/{mark}") for mark in _MARKS)


class Applicable:
    """A copy's changes, sorted. Sources come, and so do new ignored files that no tool would make again."""

    def __init__(self, record: Record, copy: CopyRecord, contents: Contents) -> None:
        self._project, self._after = record.project, Snapshot(contents, record.changes.after)
        self.brought: dict[str, Change] = {}
        # Ignored ones that come only if they are named, and the outermost names of all that is left out.
        self.left: dict[str, Change] = {}
        self.left_names: set[str] = set()
        # Whether the job edited an ignored file that no tool would make again, such as .env.
        self.has_edits_left = False
        # The folders of installed packages that the job changed or removed.
        self._behind: set[str] = set()
        base, changes = copy.base, record.changes.paths(contents)
        modules = {
            joined(path, each) for path, holder in base.checkouts.items() for each in holder.submodules
        }
        self._not_checked_out = modules - base.checkouts.keys()
        self._ignored, self._rebuilt = {*base.ignored, *record.changes.ignored}, dict[str, bool]()
        deleted = (each.before for each in changes.values() if not (each.after or each.ignored))
        self._deleted = {before.content for before in deleted if before and before.size}
        for shared, layer in copy.layers.items():
            changes |= self._layer(shared, layer, contents) if layer and not in_git_folder(shared) else {}
        git_dir = os.path.relpath(base.checkouts[""].repository.common_dir, record.project)
        given = Snapshot(contents, base.snapshot)
        for path, change in changes.items():
            if f"{path}/".startswith(f"{git_dir}/") or in_git_folder(path):
                top = next(each for each in _downwards(path) if each == git_dir or in_git_folder(each))
                self.left_names.add(f"{top}/")
                # A repository that the job made can be asked for. Nothing is written into one of the user's.
                if os.path.basename(top) == ".git" and not (given.at(top) or is_among(top, base.shared)):
                    self.left[path], self.has_edits_left = change, True
            elif change.ignored:
                self._sort_ignored(path, change)
            else:
                self.brought[path] = change
        # A folder is not made for what is left out of it. One that a brought file needs is made anyway.
        for folder in {parent for path in self.left for parent in parents(path)}:
            if folder in self.brought and self.brought[folder].ignored:
                del self.brought[folder]

    def notes(self) -> list[str]:
        what = (
            "changed in the copy only, so after an apply yours is behind: run the install in your folder too"
        )
        return [f"{few(sorted(self._behind))} {what}"] if self._behind else []

    def _has(self, path: str) -> bool:
        return bool(self._after.at(path)) or os.path.lexists(self._project / path)

    def _layer(self, shared: str, layer: str, contents: Contents) -> dict[str, Change]:
        """What was written to a large ignored folder. A layer does not tell new files from changed ones."""
        changes, is_made_again = {}, is_rebuilt(shared, self._has)
        for name, _, entry in Snapshot(contents).differences(layer):
            if not name or not entry:
                continue
            is_deletion = not (is_file(entry) or is_folder(entry) or entry.mode == LINK)
            if is_deletion or (is_made_again and entry.content not in self._deleted):
                self.left_names.add(f"{shared}/")
                self._note_behind(shared, name, entry)
            else:
                changes[f"{shared}/{name}"] = Change(None, alone(entry._replace(attributes="")), True)
        return changes

    def _sort_ignored(self, path: str, change: Change) -> None:
        around = [each for each in _downwards(path) if is_among(each, self._ignored)] or [path]
        for each in around:
            if each not in self._rebuilt:
                self._rebuilt[each] = each in self._not_checked_out or is_rebuilt(each, self._has)
        rebuilt = next((each for each in around if self._rebuilt[each]), None)
        is_moved_source = change.after and change.after.content in self._deleted
        if not change.before and (not rebuilt or is_moved_source) and rebuilt not in self._not_checked_out:
            self.brought[path] = change
            return
        self.left[path], name = change, rebuilt or around[0]
        self.left_names.add(name + "/" * (name != path or not change.is_to_a_file))
        self.has_edits_left |= bool(change.after and change.is_to_a_file and not rebuilt)
        self._note_behind(name, within(name, path), change.after)

    def _note_behind(self, folder: str, inside: str, entry: Version | None) -> None:
        if f"{folder}/" not in self._behind and not is_folder(entry):
            is_cache = any(
                CACHE_FOLDERS.fullmatch(part) or part.startswith(".vite") for part in inside.split("/")
            )
            if not is_cache and (
                folder.endswith(("node_modules", "vendor")) or self._has(f"{folder}/pyvenv.cfg")
            ):
                self._behind.add(f"{folder}/")


def _downwards(path: str) -> list[str]:
    return [*reversed(list(parents(path))), path]


def with_steps(record: Record, changes: dict[str, Change], contents: Contents) -> dict[str, Change]:
    """Adds the versions that a chain's steps gave each path, since one of them may have been applied."""
    changes, between = dict(changes), defaultdict(list)
    for step in record.steps if len(record.steps) > 1 else ():
        for path, change in step.sources(contents).items():
            changes.setdefault(path, Change(change.before, change.before))
            between[path].append(change.after)
    return changes | {path: changes[path]._replace(between=tuple(each)) for path, each in between.items()}


def successors(changes: dict[str, Change]) -> dict[str, str]:
    """The new files that are named after one that was deleted, as data.csv.gz is, each with that one."""
    deleted = {path for path, each in changes.items() if each.before and not each.after and each.is_to_a_file}
    stems = {os.path.splitext(path)[0]: path for path in deleted} | {path: path for path in deleted}
    new = (path for path, each in changes.items() if is_file(each.after))
    return {path: stems[stem] for path in new if (stem := os.path.splitext(path)[0]) in stems}


def uncommitted_work_lost(
    record: Record, changes: dict[str, Change], paths: Collection[str], contents: Contents
) -> set[str]:
    """Of `paths`, those where the job deleted the user's uncommitted file, or took their edit back.

    That is what `git stash`, `git clean` and `git checkout .` do. An edit on top of theirs, or a move, loses
    nothing.
    """
    assert record.copy
    checkouts, lost = record.copy.base.checkouts, set()
    by_checkout = defaultdict(set)
    for path in paths:
        if path in changes and changes[path].is_to_a_file and not changes[path].ignored:
            holder = checkout_around(path, checkouts)
            by_checkout[holder].add(within(holder, path))
    for holder, names in by_checkout.items():
        if not (repository := checkouts[holder].repository).exists or not repository.common_dir.is_dir():
            continue
        with checkouts[holder].git_on(repository.top, contents.folder, users_index=True) as git:
            git("update-index", "-q", "--refresh", "--ignore-submodules", accept=range(256))
            options, head = ("-z", "--name-only", "--ignore-submodules"), repository.git.commit_of("HEAD")
            unstaged = {
                *git.fields("diff-files", *options),
                *git.fields("ls-files", "-z", "-o", "--exclude-standard"),
            }
            edited = set(git.fields("diff-index", *options, head)) if head else set()
            for name in names & (unstaged | edited):
                before, after, *_ = changes[path := joined(holder, name)]
                if before and not is_folder(before) and not after:
                    lost |= {path} if name in unstaged else set()
                elif name in edited and (
                    committed := _committed(git, f"{head}:{name}", before or after, contents)
                ):
                    lost |= {path} if holds(after, before, committed, contents) else set()
    if lost:
        elsewhere = {each.after.content for each in changes.values() if each.after}
        lost = {
            path for path in lost if not (before := changes[path].before) or before.content not in elsewhere
        }
        lost -= {*successors(changes).values(), *renames(changes, contents).values()}
    return lost


def _committed(git: Git, name: str, like: Version | None, contents: Contents) -> Version | None:
    with tempfile.TemporaryFile(dir=contents.folder) as file:
        if (
            not like
            or not is_file(like)
            or git.run("cat-file", "--filters", name, stdout=file, accept=range(256)).returncode
        ):
            return None
        file.seek(0)
        return Version(like.mode, contents.add(file))
