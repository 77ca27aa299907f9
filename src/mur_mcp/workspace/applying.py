"""Merging a workspace's changes into the user's folder: all is decided first, and only then written.

Every file is replaced by one rename, so after a kill each is as it was or as it should be, and a second
apply finishes the rest. The journal names the drafts to clear away, and what earlier applies wrote.
"""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mur_mcp.errors import MurError, quoted
from mur_mcp.workspace.changes import Change, ChangeSet, blobs_folder
from mur_mcp.workspace.files import (
    FOLDER,
    Blobs,
    Version,
    in_git_folder,
    is_folder,
    parents,
    same,
    write_whole,
)
from mur_mcp.workspace.merge import Conflict, conflict_error, merge_change
from mur_mcp.workspace.planted import flag_applied
from mur_mcp.workspace.users_folder import UsersFolder
from mur_mcp.workspace.worktree import Worktree


@dataclass(frozen=True)
class Applied:
    """What an apply did to the user's folder."""

    # Written or removed.
    files: tuple[str, ...]
    # How many were as the job left them already.
    unchanged: int
    warnings: tuple[str, ...]


class _Journal:
    """Written before the folder is."""

    def __init__(self, file: Path) -> None:
        self._file = file
        stored = json.loads(file.read_bytes()) if file.exists() else {}
        self.drafts: list[str] = stored.get("drafts", [])
        # By path: the author of a step, and the content that merging it gave.
        self.merged: dict[str, list[tuple[str, str]]] = stored.get("merged", {})

    def store(self) -> None:
        write_whole(
            self._file, json.dumps({"drafts": self.drafts, "merged": self.merged}).encode(), durable=True
        )

    def since_last_apply(self, path: str, change: Change, ours: Version | None) -> Change:
        """A file that is as an apply left it holds that step already."""
        authors = {
            author for author, content in self.merged.get(path, ()) if ours and ours.content == content
        }
        applied = [step for step in change.steps if step.author in authors]
        return replace(change, before=applied[-1].version) if applied else change


def apply(worktree: Worktree) -> Applied:
    project, journal = worktree.project, _Journal(worktree.owner / "apply.json")
    if not project.is_dir() or project.resolve() != project:
        raise MurError("E-ARG-004", f"{project} is gone, or now leads elsewhere", "put the folder back")
    saved, git_dir = ChangeSet.load(worktree.owner), worktree.base.repository.common_dir
    changes = {
        path: change
        for path, change in saved.sources().items()
        if not in_git_folder(path) and not (project / path).is_relative_to(git_dir)
    }
    with tempfile.TemporaryDirectory(prefix="apply-", dir=worktree.owner) as scratch:
        blobs = Blobs(Path(scratch), blobs_folder(worktree.owner))
        folder = UsersFolder(project, blobs)
        folder.remove_drafts(journal.drafts)
        writes = _decide(changes, folder, journal, blobs)
        if writes:
            _write(writes, folder, journal)
    files = tuple(path for path in sorted(writes) if _is_file_change(folder.at(path), writes[path]))
    wanted = [path for path, each in changes.items() if _is_file_change(each.before, each.after)]
    written = [path for path in files if writes[path]]
    flag = flag_applied(project, written, _hooks_path(worktree) if written else None)
    left = saved.summary.ignored and f"ignored files were not applied: {saved.summary.ignored}"
    warnings = (flag, left, *(() if changes else saved.summary.warnings))
    return Applied(files, len(set(wanted) - set(files)), tuple(filter(None, warnings)))


def _is_file_change(before: Version | None, after: Version | None) -> bool:
    return not same(before, after) and any(side and not is_folder(side) for side in (before, after))


def _decide(
    changes: dict[str, Change], folder: UsersFolder, journal: _Journal, blobs: Blobs
) -> dict[str, Version | None]:
    """What to put at each path that must change."""
    writes, conflicts = {}, set()
    for path, change in changes.items():
        ours = folder.at(path)
        try:
            result = merge_change(journal.since_last_apply(path, change, ours), ours, blobs)
        except Conflict:
            conflicts.add(path)
            continue
        if not same(result, ours):
            writes[path] = result
            if result and change.after and result.content != change.after.content:
                journal.merged.setdefault(path, []).append((change.steps[-1].author, result.content))
    conflicts |= _keep_full_folders(writes, folder) | _make_parents(writes, folder)
    if conflicts:
        remedy = "nothing was changed; set your own edits to them aside, or merge by hand from the job's diff"
        raise conflict_error(conflicts, f"the job's changes and {folder.root}", remedy)
    return writes


def _keep_full_folders(writes: dict[str, Version | None], folder: UsersFolder) -> set[str]:
    """A folder stays for what the user has in it. Returns those that were to become a file."""
    conflicts = set()
    for path in sorted(writes, reverse=True):
        if is_folder(folder.at(path)) and not is_folder(writes[path]):
            inside = (f"{path}/{name}" for name in folder.names_in(path))
            if any(child not in writes or writes[child] for child in inside) and writes.pop(path):
                conflicts.add(path)
    return conflicts


def _make_parents(writes: dict[str, Version | None], folder: UsersFolder) -> set[str]:
    """Returns the paths that lie beneath a file or a link, or that would replace a name in another case."""
    conflicts, removed = set(), {path.casefold() for path, version in writes.items() if not version}
    for path in sorted(path for path, version in writes.items() if version):
        for parent in parents(path):
            if found := writes[parent] if parent in writes else folder.at(parent):
                if not is_folder(found):
                    conflicts.add(path)
                break
            writes[parent] = Version(FOLDER)
    taken = {path for path, version in writes.items() if version and folder.is_taken_in_another_case(path)}
    return conflicts | {path for path in taken if path.casefold() not in removed}


def _write(writes: dict[str, Version | None], folder: UsersFolder, journal: _Journal) -> None:
    folder.require_writable(writes)
    drafts = {
        path: folder.draft_for(path, writes)
        for path, version in writes.items()
        if version and not is_folder(version)
    }
    journal.drafts = list(drafts.values())
    journal.store()
    try:
        for path, draft in drafts.items():
            version = writes[path]
            assert version
            folder.write_draft(draft, version, durable=path in journal.merged)
        if moved := [path for path in writes if folder.has_changed(path)]:
            raise MurError(
                "E-GIT-002", f"conflict: {quoted(moved[0], 200)} changed during the apply", "apply again"
            )
        folder.replace(writes, drafts)
    except BaseException:
        with suppress(OSError):
            folder.remove_drafts(journal.drafts)
        raise
    journal.drafts = []
    journal.store()


def _hooks_path(worktree: Worktree) -> str | None:
    repository = worktree.base.repository
    # The last is our own override.
    paths = repository.git.fields("config", "-z", "--get-all", "core.hooksPath", accept=range(256))[:-1]
    return os.path.relpath(repository.top / paths[-1], repository.top) if paths else None
