"""Three-way merges: of one path, and of the changes of the jobs that a job follows."""

import stat
import time
from collections.abc import Collection, Sequence

from mur_mcp.errors import MurError, quoted
from mur_mcp.workspace.changes import Change, Step
from mur_mcp.workspace.files import (
    FOLDER,
    Blobs,
    Version,
    is_file,
    is_folder,
    parents,
    same,
    short_hash,
)
from mur_mcp.workspace.git import git_without_repository
from mur_mcp.workspace.manifest import Entry, Manifest

_NAMED_CONFLICTS = 20


class Conflict(Exception):
    """Both sides changed a path, in ways that cannot both hold."""


def conflict_error(paths: Collection[str], between: str, remedy: str) -> MurError:
    names = ", ".join(quoted(path, 200) for path in sorted(paths)[:_NAMED_CONFLICTS])
    more = f" and {len(paths) - _NAMED_CONFLICTS} more" if len(paths) > _NAMED_CONFLICTS else ""
    return MurError("E-GIT-002", f"conflict in {names}{more}, between {between}", remedy)


def merge(base: Version | None, ours: Version | None, theirs: Version | None, blobs: Blobs) -> Version | None:
    if same(ours, theirs) or same(base, theirs):
        return ours
    if same(base, ours) or (is_folder(ours) and is_folder(theirs)):
        return theirs
    nothing_to_lose = not ours or (base and (_kind(ours), ours.content) == (_kind(base), base.content))
    if base and _kind(theirs) != _kind(base) and nothing_to_lose:
        return theirs
    if not (ours and theirs and is_file(ours) and is_file(theirs)):
        raise Conflict
    if ours.content == theirs.content and not (base and is_file(base)):
        return theirs
    if not (base and is_file(base)):
        raise Conflict
    # Bit by bit, so one side's +x and the other's g-w both hold.
    mode = base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))
    return Version(mode, _merge_content(base.content, ours.content, theirs.content, blobs), time.time_ns())


def merge_change(change: Change, ours: Version | None, blobs: Blobs) -> Version | None:
    """What a change makes of a path that now holds `ours`, which may be one of the change's own steps."""
    if any(same(ours, step.version) for step in change.steps):
        return change.after
    return merge(change.before, ours, change.after, blobs)


def _kind(version: Version | None) -> int:
    return stat.S_IFMT(version.mode) if version else 0


def _merge_content(base: str, ours: str, theirs: str, blobs: Blobs) -> str:
    if base in (ours, theirs) or ours == theirs:
        return theirs if base == ours else ours
    files = map(blobs.path, (ours, base, theirs))
    # Its status is the number of conflicts, or 255 for a binary file.
    done = git_without_repository(blobs.folder).run("merge-file", "--stdout", *files, accept=range(256))
    if done.returncode:
        raise Conflict
    return blobs.add_bytes(done.stdout)


def combine(sets: Sequence[dict[str, Change]], manifest: Manifest, blobs: Blobs) -> dict[str, Change]:
    """All of `sets` as changes to the snapshot. Where ignored files clash, the last set wins."""
    combined: dict[str, Change] = {}
    conflicts = set()
    for path, change in (item for changes in sets for item in changes.items()):
        try:
            change = _rebased(change, manifest.version(path), blobs)
            combined[path] = _joined(combined[path], change, blobs) if path in combined else change
        except Conflict:
            conflicts.add(path)
    if combined:
        conflicts |= _give_parents(combined, manifest)
    if conflicts:
        remedy = "make one of them follow the other, or change different lines"
        raise conflict_error(conflicts, "the changes that this job starts from", remedy)
    return _newer_than_builds(combined, sets) if len(sets) > 1 else combined


def entries_with(manifest: Manifest, changes: dict[str, Change]) -> dict[str, Entry]:
    if not changes:
        return manifest.entries
    entries = dict(manifest.entries)
    for path, change in changes.items():
        if change.after:
            entries[path] = change.after
        else:
            entries.pop(path, None)
    return entries


def _rebased(change: Change, now: Version | None, blobs: Blobs) -> Change:
    """For a change that was made to another snapshot."""
    if change.ignored or same(change.before, now):
        return Change(now, change.steps, change.ignored)
    version = merge_change(change, now, blobs)
    return Change(now, (*change.steps, Step(short_hash(change.steps[-1].author, now and now[:2]), version)))


def _joined(ours: Change, theirs: Change, blobs: Blobs) -> Change:
    our_authors, their_authors = ({step.author for step in each.steps} for each in (ours, theirs))
    if their_authors <= our_authors:
        return ours
    if our_authors <= their_authors or (ours.ignored and theirs.ignored):
        return theirs
    if ours.ignored or theirs.ignored:
        return theirs if ours.ignored else ours
    shared = [step.version for step in ours.steps if step.author in their_authors]
    version = merge(shared[-1] if shared else ours.before, ours.after, theirs.after, blobs)
    steps = (*ours.steps, *(step for step in theirs.steps if step.author not in our_authors))
    return Change(ours.before, (*steps, Step(short_hash(*sorted(our_authors | their_authors)), version)))


def _give_parents(combined: dict[str, Change], manifest: Manifest) -> set[str]:
    """A folder that one removed stays for what another put in it. Returns those that are no folder now."""
    entries, conflicts = entries_with(manifest, combined), set()
    for path in sorted(entries):
        for parent in parents(path):
            if parent in entries:
                if not stat.S_ISDIR(entries[parent][0]):
                    conflicts.add(parent)
                break
            entries[parent] = folder = Version(FOLDER)
            change = combined.get(parent, Change(None, ()))
            combined[parent] = change.then(Step(short_hash("kept", parent), folder))
    return conflicts


def _newer_than_builds(combined: dict[str, Change], sets: Sequence[dict[str, Change]]) -> dict[str, Change]:
    """One job's build output can be newer than another's edit, and would pass for up to date."""
    now = time.time_ns()
    for path, change in combined.items():
        last = change.steps[-1]
        known_to_all = all(path in changes and changes[path].steps[-1] == last for changes in sets)
        if last.version and not change.ignored and not known_to_all:
            step = Step(last.author, last.version._replace(mtime_ns=now))
            combined[path] = Change(change.before, (*change.steps[:-1], step))
    return combined
