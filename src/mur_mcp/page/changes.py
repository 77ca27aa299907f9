"""Change sets: a project's in order, one's files, several side by side; and acting on one."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, unquote_to_bytes

from pydantic import Field

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.page import shapes, views
from mur_mcp.page.shapes import Count, Words
from mur_mcp.runs import upkeep
from mur_mcp.runs.replies.types import AppliedChanges
from mur_mcp.runs.store import RunRecord
from mur_mcp.runs.store.records import ChangeRecord
from mur_mcp.runs.supervisor import Supervisor
from mur_mcp.workspace.views import FileChange

_SETS_PER_PAGE = 50
_FILES_PER_PAGE = 200
_FILES_NAMED = 10
_COMPARED_AT_FIRST, _MOST_COMPARED = 4, 8

# A closed set never changes, and the page asks for its files at every look.
_lately_listed: dict[tuple[Path, int], Sequence[FileChange]] = {}
_saves_begun: set[tuple[Path, int]] = set()


def save_left_work(supervisor: Supervisor) -> None:
    """Starts to record what the jobs of dead servers changed, once for each run, so that it can be shown."""

    async def save(run: RunRecord) -> None:
        with suppress(MurError):
            await upkeep.save_left_work(supervisor.store, supervisor.machine, run)

    for run in supervisor.store.runs_with_unsaved_work():
        if (run.folder, run.attempt) not in _saves_begun and run.owner.liveness() == "dead":
            _saves_begun.add((run.folder, run.attempt))
            supervisor.engine.tasks.start_soon(save, run)


async def list_changes(
    supervisor: Supervisor, project: str = "", state: Words = "", before: Count | None = None
) -> shapes.ChangesAnswer:
    """`project` may be a folder inside one. Without it, every project's."""
    store = supervisor.store
    with store.snapshot():
        projects = {str(path): unapplied for path, _, unapplied in store.projects()}
        around = (path for path in projects if f"{project}/".startswith(f"{path}/"))
        project = max(around, key=len, default=project)
        found = [
            record
            for path in ([project] if project else projects)
            for record in store.project_changes(path, state, before, _SETS_PER_PAGE + 1)
        ]
        listed = sorted(found, key=lambda record: record.id, reverse=True)[:_SETS_PER_PAGE]
        return {
            **views.circumstances(supervisor),
            "project": project,
            "projects": [
                {"path": path, "shown": views.shown_path(path), "unapplied": count}
                for path, count in projects.items()
            ],
            "sets": [views.change_row(supervisor, record) for record in listed],
            "older": listed[-1].id if len(found) > len(listed) else None,
        }


async def list_files(
    supervisor: Supervisor, run: str, job: int | None, attempt: Count | None = None, page: Count = 0
) -> shapes.FilesAnswer:
    store = supervisor.store
    record = store.change_set(store.run(run).key, job, attempt)
    files = await _files(supervisor, record) if record else []
    listed, paging = views.paged(files, page, _FILES_PER_PAGE)
    others = store.overlapping(record)[:20] if record else []
    return {
        "set": views.change_row(supervisor, record) if record else None,
        "files": [_file_row(file, file.path) for file in listed],
        "paging": paging,
        "overlapping": [
            {"run_id": run_id, "job": number, "name": name}
            for run_id, number, name, _ in others
            if number is not None
        ],
    }


async def compare(
    supervisor: Supervisor,
    run: str,
    jobs: Annotated[list[Count], Field(max_length=_MOST_COMPARED)],
    page: Count = 0,
    file: str = "",
) -> shapes.CompareAnswer:
    """What these isolated jobs changed, or else the first few. A rename counts at both of its paths."""
    store, record = supervisor.store, supervisor.store.run(run)
    sets = {each.job: each for each in store.change_sets(record.key) if not (each.in_place or each.open)}
    numbers = sorted(number for number in sets if number is not None)
    chosen = store.jobs_numbered(
        record.key, [each for each in jobs if each in sets] or numbers[:_COMPARED_AT_FIRST]
    )
    columns: list[shapes.CompareColumn] = [
        {
            "set": views.change_row(supervisor, sets[row["job"]]),
            "attempt": row["attempts"][sets[row["job"]].attempt - 1],
        }
        for row in views.job_rows(supervisor, record, chosen)
    ]
    by_path = [_by_path(await _files(supervisor, sets[job.job])) for job in chosen]
    paths = sorted({path for files in by_path for path in files})
    listed, paging = views.paged(paths, page, _FILES_PER_PAGE)

    def row(path: str) -> shapes.CompareRow:
        cells = [_file_row(files[path], path) if path in files else None for files in by_path]
        return {"key": _key(path), "path": views.shown_path(path), "cells": cells}

    return {
        **views.circumstances(supervisor),
        "run": views.run_details(supervisor, record),
        "columns": columns,
        "choices": [
            views.job_name(job) for job in store.jobs_numbered(record.key, numbers[: views.JOBS_PER_PAGE])
        ],
        "most": _MOST_COMPARED,
        "files": [row(path) for path in listed],
        "paging": paging,
        "shown": row(_path(file) or listed[0]) if listed else None,
    }


async def patch_of(supervisor: Supervisor, run: str, job: int | None, attempt: int | None, key: str) -> bytes:
    record = supervisor.store.change_set(supervisor.store.run(run).key, job, attempt)
    if record and (file := _by_path(await _files(supervisor, record)).get(_path(key))):
        return await record.kept(supervisor.machine).patch(file)
    raise MurError(
        "E-ARG-002", f"{views.shown_path(_path(key))} is not among these changes", "choose another file"
    )


async def apply(
    supervisor: Supervisor,
    run: str,
    job: int | None,
    attempt: Count,
    state: Words,
    paths: list[str] | None = None,
) -> shapes.ActionResult:
    chosen = await _chosen(supervisor, _as_shown(supervisor, run, job, attempt, state), paths)
    return _merged("Applied to", await supervisor.apply(run, job, attempt=attempt, paths=chosen))


async def undo(
    supervisor: Supervisor,
    run: str,
    job: int | None,
    attempt: Count,
    state: Words,
    paths: list[str] | None = None,
) -> shapes.ActionResult:
    chosen = await _chosen(supervisor, _as_shown(supervisor, run, job, attempt, state), paths)
    return _merged("Undone in", await supervisor.undo(run, job, attempt=attempt, paths=chosen))


async def discard(
    supervisor: Supervisor, run: str, job: int | None, attempt: Count, state: Words
) -> shapes.ActionResult:
    views.require_person(supervisor, "discard work")
    _as_shown(supervisor, run, job, attempt, state)
    await supervisor.discard(run, job, attempt=attempt)
    return views.result("Discarded.")


def _as_shown(supervisor: Supervisor, run: str, job: int | None, attempt: int, state: str) -> ChangeRecord:
    record = supervisor.store.change_set(supervisor.store.run(run).key, job, attempt)
    if record and record.state == state:
        return record
    what = f"these changes were shown as {state}, and are now {record.state if record else 'gone'}"
    raise MurError("E-ARG-006", what, "nothing was done; look at them again")


async def _chosen(supervisor: Supervisor, record: ChangeRecord, keys: list[str] | None) -> list[str] | None:
    """A renamed file goes with its old path."""
    if keys is None:
        return None
    paths = {_path(key) for key in keys}
    old = {file.old_path for file in await _files(supervisor, record) if file.old_path and file.path in paths}
    return sorted(paths | old)


def _merged(done: str, merge: AppliedChanges) -> shapes.ActionResult:
    named, count = merge["files"][:_FILES_NAMED], merge["files_count"]
    rest = f" and {count - len(named):,} more" * (count > len(named))
    said = (
        f"{done} {merge['cwd']}: {', '.join(named)}{rest}"
        if count
        else f"No file of {merge['cwd']} had to change."
    )
    return views.result(said, *merge.get("warnings", ()))


async def _files(supervisor: Supervisor, record: ChangeRecord) -> Sequence[FileChange]:
    if record.open or record.state == "discarded":
        return []
    if (files := _lately_listed.pop(key := (record.folder, record.number), None)) is None:
        files = await record.kept(supervisor.machine).files()
    _lately_listed[key] = files
    if len(_lately_listed) > _MOST_COMPARED:
        del _lately_listed[next(iter(_lately_listed))]
    return files


def _by_path(files: Sequence[FileChange]) -> dict[str, FileChange]:
    return {file.old_path: file for file in files if file.old_path} | {file.path: file for file in files}


def _key(path: str) -> str:
    """A file's name may be any bytes, and JSON and addresses carry only text."""
    return quote(os.fsencode(path))


def _path(key: str) -> str:
    return os.fsdecode(unquote_to_bytes(key))


def _file_row(file: FileChange, path: str) -> shapes.FileRow:
    """As seen from `path`, which is the old or the new one."""
    moved_away = path != file.path
    return {
        "key": _key(path),
        "path": views.shown_path(path),
        "how": f"renamed to {views.shown_path(file.path)}" if moved_away else ", ".join(_described(file)),
        "added": 0 if moved_away else file.added,
        "removed": 0 if moved_away else file.removed,
        "digest": ascii(
            (
                file.path,
                file.old_path,
                *((side.mode, side.content) if side else None for side in (file.before, file.after)),
            )
        ),
    }


def _described(file: FileChange) -> list[str]:
    """All that a count of lines does not say."""
    before, after = file.before, file.after
    words = [f"renamed from {views.shown_path(file.old_path)}"] if file.old_path else []
    if before and after and before.kind != after.kind:
        words.append(f"was a {before.kind}, now a {after.kind}")
    elif before and after and before.mode != after.mode:
        words.append(f"mode {before.mode & 0o7777:o} → {after.mode & 0o7777:o}")
    elif before and before == after and not file.old_path:
        words.append("owner, set-id bits or attributes changed")
    elif before and not after:
        words.append(f"{before.kind} deleted")
    elif after and not before:
        words.append(f"new {'executable ' * bool(after.kind == 'file' and after.mode & 0o100)}{after.kind}")
    if after and after.kind == "link":
        words.append(f"leads to {views.shown_path(after.content)}")
    if file.ignored:
        words.append("ignored by git")
    if file.binary:
        sizes = " → ".join(format_size(side.size) for side in (before, after) if side)
        words.append(f"binary, or too large to show: {sizes}")
    return words
