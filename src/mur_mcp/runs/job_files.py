"""The files that a job made: opening one, and applying an isolated job's changes to the user's folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.cwd import checked_cwd
from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.records.text import fitting_items, fitting_warnings, short_line
from mur_mcp.runs.replies.types import AppliedChanges
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, Store, job_folder
from mur_mcp.runs.store.records import shared_tmp
from mur_mcp.sandbox.policy import tmp_layer_files
from mur_mcp.workspace.job_files import open_job_file
from mur_mcp.workspace.kept import KeptChanges


def open_file(store: Store, run: RunRecord, job: JobRecord, name: str) -> Callable[[], BinaryIO]:
    """Returns what opens a file that the job made. That blocks, so call it in a thread."""
    folder = job_folder(run.folder, None if run.fleet else job.job)
    tmp = Path(job.facts.get("tmp_writes") or tmp_layer_files(shared_tmp(run.folder)))
    return cast(Callable[[], BinaryIO], partial(open_job_file, store.home, name, folder, tmp))


async def apply_changes(
    store: Store, machine: Machine, catalog: Catalog, run: RunRecord, chosen: int | str | None
) -> AppliedChanges:
    if store.request(run).isolation == "none":
        what = f"run {run.id} was not isolated, so it has no changes to apply"
        raise MurError("E-ARG-006", what, "its jobs wrote in their own cwd; pass isolation next time")
    number = _job_to_apply(store, run, chosen)
    kept, warnings = KeptChanges(machine, job_folder(run.folder, number).root), []
    checked_cwd(str(kept.project), catalog.home, catalog.settings.roots)
    if any(each.job == number for each in store.change_sets(run, only_open=True)):
        try:
            store.writer(run).changes_saved(number, await kept.save())
        except MurError as error:
            warnings.append(str(error))  # work whose branch cannot be made can still be applied
    applied = await kept.apply()
    reply: AppliedChanges = {
        "run_id": run.id,
        "cwd": short_line(str(kept.project), 1000) or "",
        "files": fitting_items(applied.files, 3500),
        "files_count": len(applied.files),
        "already_applied": applied.unchanged,
    }
    warnings += applied.warnings
    state = run.state if number is None else store.job(run, number).state
    if state != "done":
        how = "its server died" if state in UNFINISHED else f"it is {state}"
        warnings.append(f"⚠ these are the changes of work that did not end as done: {how}")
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
