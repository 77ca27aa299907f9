"""Planning a three-way merge into a folder or a snapshot. It finds every conflict, and writes nothing."""

import json
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from mur_mcp.errors import MurError, quoted
from mur_mcp.workspace.changes import Change
from mur_mcp.workspace.git import git_without_repository
from mur_mcp.workspace.snapshot import (
    FOLDER,
    Version,
    Writes,
    alone,
    as_attributes,
    is_file,
    is_folder,
    parents,
    same,
    same_with_attributes,
)
from mur_mcp.workspace.store import Contents

_NAMED_CONFLICTS = 20
_PRIVILEGES = ("bits", "security.capability")


class MergeTarget(Protocol):
    """What changes are merged into."""

    contents: Contents

    def at(self, path: str) -> Version | None: ...

    def names_in(self, folder: str) -> Collection[str]: ...


class Conflict(Exception):
    """Both sides changed a path, in ways that cannot both hold."""


def conflict_error(paths: Collection[str], between: str, remedy: str) -> MurError:
    names = ", ".join(quoted(path, 200) for path in sorted(paths)[:_NAMED_CONFLICTS])
    more = f" and {len(paths) - _NAMED_CONFLICTS} more" if len(paths) > _NAMED_CONFLICTS else ""
    return MurError("E-GIT-002", f"conflict in {names}{more}, between {between}", remedy)


def plan(sets: Iterable[Mapping[str, Change]], target: MergeTarget) -> tuple[Writes, set[str]]:
    """What the sets, one after another, make of the target's paths; and the paths that conflict."""
    writes: Writes = {}
    conflicts = set()
    for path, change in (item for changes in sets for item in changes.items()):
        ours = writes[path] if path in writes else alone(target.at(path))
        try:
            merged = _merge(_base_for(change, ours, target.contents), ours, change.after, target.contents)
            writes[path] = _with_attributes(merged, ours, change)
        except Conflict:
            conflicts.add(path)
    writes = {
        path: entry
        for path, entry in writes.items()
        if not same_with_attributes(entry, alone(target.at(path)))
    }
    return writes, conflicts | _keep_full_folders(writes, target) | _make_parents(writes, target)


def holds(ours: Version | None, before: Version | None, after: Version | None, contents: Contents) -> bool:
    """Whether `ours` has the change from `before` to `after` in it already."""
    try:
        return not same(before, after) and same(_merge(before, ours, after, contents), ours)
    except Conflict:
        return False


def _with_attributes(merged: Version | None, ours: Version | None, change: Change) -> Version | None:
    """A file keeps its owner and attributes, as under an edit in place, unless the change is to those."""
    if not (merged and ours and change.after and merged.kind == ours.kind == change.after.kind):
        return merged
    sides = (change.before or change.after, ours, change.after)
    if not any(side.attributes for side in sides):
        return merged
    base, mine, theirs = (json.loads(side.attributes or "{}") for side in sides)
    kept = mine | {key: theirs.get(key) for key in base | theirs if mine.get(key) == base.get(key)}
    # A file has a privilege only with the very content and mode that it was given to.
    had_by = ((ours, mine), (change.after, theirs))
    holders = [had for side, had in had_by if is_folder(side) or same(side, merged)]
    kept |= {key: None for key in _PRIVILEGES if all(had.get(key) != kept.get(key) for had in holders)}
    return merged._replace(attributes=as_attributes({key: v for key, v in kept.items() if v is not None}))


def _base_for(change: Change, ours: Version | None, contents: Contents) -> Version | None:
    """If an earlier job of the chain was applied, the rest is merged from where that one left off."""
    applied = (step for step in reversed(change.between) if holds(ours, change.before, step, contents))
    return next(applied, change.before)


def _merge(
    base: Version | None, ours: Version | None, theirs: Version | None, contents: Contents
) -> Version | None:
    if same(ours, theirs) or same(base, theirs):
        return ours
    if same(base, ours) or (is_folder(ours) and is_folder(theirs)):
        return theirs
    nothing_to_lose = not ours or (base and (ours.kind, ours.content) == (base.kind, base.content))
    if base and (theirs and theirs.kind) != base.kind and nothing_to_lose:
        return theirs
    if not (ours and theirs and is_file(ours) and is_file(theirs)):
        raise Conflict
    if not (base and is_file(base)):
        if ours.content == theirs.content:
            return theirs
        raise Conflict
    # Bit by bit, so one side's +x and the other's g-w both hold.
    mode = base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))
    if base.content == ours.content:
        return theirs._replace(mode=mode)
    if theirs.content in (base.content, ours.content):
        return ours._replace(mode=mode)
    return _merge_lines(mode, (ours, base, theirs), contents)


def _merge_lines(mode: int, sides: Iterable[Version], contents: Contents) -> Version:
    with tempfile.TemporaryDirectory(prefix="git-", dir=contents.folder) as scratch:
        files = [f"{scratch}/{number}" for number in range(3)]
        for side, file in zip(sides, files, strict=True):
            contents.write(side.content, file)
        # Its status is the number of conflicts, or 255 for a binary file.
        if git_without_repository(contents.folder).run("merge-file", *files, accept=range(256)).returncode:
            raise Conflict
        with open(files[0], "rb") as merged:
            return Version(mode, contents.add(merged), time.time_ns(), merged.seek(0, 2))


def _keep_full_folders(writes: Writes, target: MergeTarget) -> set[str]:
    """A folder stays for what else is in it. Returns those that were to become a file."""
    conflicts = set()
    for path in sorted(writes, reverse=True):
        if is_folder(target.at(path)) and not is_folder(writes[path]):
            inside = (f"{path}/{name}" for name in target.names_in(path))
            if any(child not in writes or writes[child] for child in inside) and writes.pop(path):
                conflicts.add(path)
    return conflicts


def _make_parents(writes: Writes, target: MergeTarget) -> set[str]:
    """Returns the paths that would lie beneath a file or a link."""
    conflicts = set()
    for path in sorted(path for path, entry in writes.items() if entry):
        for parent in parents(path):
            if found := writes[parent] if parent in writes else target.at(parent):
                if not is_folder(found):
                    conflicts.add(path)
                break
            # One that was to go stays, with its mode.
            if parent in writes and is_folder(target.at(parent)):
                del writes[parent]
            else:
                writes[parent] = Version(FOLDER)
    return conflicts
