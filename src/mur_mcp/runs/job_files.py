"""The files that a job made: reading one, and applying an isolated job's changes to the user's folder."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.cwd import checked_cwd
from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.text import fitting_items, fitting_warnings, short_line
from mur_mcp.runs.logs import Query, page_of
from mur_mcp.runs.replies.types import AppliedChanges, LogFacts, LogPage
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, Store, job_folder
from mur_mcp.runs.store.records import shared_tmp
from mur_mcp.sandbox.spec import tmp_layer_files
from mur_mcp.workspace import apply_workspace, open_job_file, save_workspace

# Model providers take 5 MB, in base64.
_IMAGE_BYTES = 3_750_000
# The kinds that models can see, by how their files start.
_IMAGES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


@dataclass(frozen=True)
class Image:
    """A file that is shown as a picture."""

    data: bytes
    mime_type: str


def open_file(store: Store, run: RunRecord, job: JobRecord, name: str) -> Callable[[], BinaryIO]:
    """Returns what opens a file that the job made. That blocks, so call it in a thread."""
    workspace = store.workspace(run.key, None if run.fleet else job.job)
    folder = JobFolder(run.folder) if run.fleet else job_folder(run.folder, job.job)
    tmp = Path(job.facts.get("tmp_writes") or tmp_layer_files(shared_tmp(run.folder)))
    return partial(open_job_file, name, folder, workspace.worktree if workspace else None, tmp)


async def read_file(store: Store, machine: Machine, query: Query, name: str) -> tuple[LogPage, Image | None]:
    await store.catch_up()
    run = store.run(query.run_id)
    job = store.job(run, query.job or 0)
    if query.attempt not in (None, job.attempt):
        raise MurError("E-ARG-001", "only the latest attempt's files are kept", "leave `attempt` out")
    workspace = store.workspace(run.key, None if run.fleet else job.job)
    folder = JobFolder(run.folder) if run.fleet else job_folder(run.folder, job.job)
    tmp = Path(job.facts.get("tmp_writes") or tmp_layer_files(shared_tmp(run.folder)))
    facts: LogFacts = {
        "run_id": run.id,
        "job": job.job,
        "file": short_line(name, 300) or "",
        "state": job.state,
    }

    def read() -> tuple[LogPage, Image | None]:
        with open_job_file(name, folder, workspace.worktree if workspace else None, tmp) as file:
            kind = _image_kind(file.read(12))
            if not kind:
                return page_of(file, facts, query.offset, query.tail, query.grep, growing=False), None
            file.seek(0)
            data = file.read(_IMAGE_BYTES + 1)
        if len(data) > _IMAGE_BYTES:
            what = f"the image is larger than {format_size(_IMAGE_BYTES)}"
            raise MurError("E-ARG-005", what, "have a job make a smaller one")
        page = cast(LogPage, {**facts, "text": "", "total_bytes": len(data), "note": f"a {kind} image"})
        return page, Image(data, f"image/{kind}")

    return await machine.in_thread(read)


def _image_kind(head: bytes) -> str | None:
    if head[:4] + head[8:] == b"RIFFWEBP":
        return "webp"
    return next((kind for start, kind in _IMAGES.items() if head.startswith(start)), None)


async def apply_changes(
    store: Store, machine: Machine, catalog: Catalog, run: RunRecord, chosen: int | str | None
) -> AppliedChanges:
    if store.request(run).isolation == "none":
        what = f"run {run.id} was not isolated, so it has no changes to apply"
        raise MurError("E-ARG-006", what, "its jobs wrote in their own cwd; pass isolation next time")
    number = _job_to_apply(store, run, chosen)
    workspace = store.workspace(run.key, number)
    if not workspace:
        raise MurError("E-ARG-006", f"run {run.id} has no changes there: that job never got its copy")
    worktree = workspace.worktree
    checked_cwd(str(worktree.project), catalog.home, catalog.settings.roots)
    if not worktree.owner.is_dir():
        what = f"those changes are not on this machine: they were left in {worktree.owner}"
        raise MurError("E-ARG-006", what, "fetch them from the node that ran the job")
    warnings = []
    if not workspace.saved:
        try:
            store.writer(run).workspace_saved(number, await save_workspace(machine, worktree))
        except MurError as error:
            warnings.append(str(error))  # work whose branch cannot be made can still be applied
    applied = await apply_workspace(machine, worktree)
    reply: AppliedChanges = {
        "run_id": run.id,
        "cwd": short_line(str(worktree.project), 1000) or "",
        "files": fitting_items(applied.files, 3500),
        "files_count": len(applied.files),
        "already_applied": applied.unchanged,
    }
    warnings += applied.warnings
    state = run.state if number is None else store.job(run, number).state
    if state != "done":
        warnings.append(f"⚠ these are the changes of work that did not end as done: it is {state}")
    if number is not None:
        reply["job"] = number
    if warnings:
        reply["warnings"] = fitting_warnings(warnings, 2500)
    return reply


def _job_to_apply(store: Store, run: RunRecord, chosen: int | str | None) -> int | None:
    """None for a fleet, whose members share one copy."""
    total = sum(store.counts(run.key).values())
    if not run.fleet and chosen is None and total > 1:
        raise MurError("E-ARG-001", f"run {run.id} has {total} jobs, each with its own changes", "pass job")
    job = None if run.fleet else store.job(run, chosen or 0)
    if run.live and (job is None or job.state in UNFINISHED):
        what = f"{job.label if job else 'the fleet'} is still at work"
        raise MurError("E-ARG-006", what, "wait for it to end, or cancel it first")
    return job.job if job else None
