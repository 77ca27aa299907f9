"""Commands for what jobs leave behind: applying, undoing and discarding changes, and collecting the rest."""

from functools import partial
from typing import Annotated, Any

import typer

from mur_mcp.cli.common import Job, Json, RunId, on_run, seconds_of, show, supervised, tell
from mur_mcp.config.units import format_size
from mur_mcp.errors import CODES, MurError
from mur_mcp.mcp.arguments import number_or_name
from mur_mcp.runs import upkeep
from mur_mcp.runs.replies import wording
from mur_mcp.runs.supervisor import Supervisor
from mur_mcp.sandbox.home_upkeep import lasting_folders

Attempt = Annotated[int | None, typer.Option(min=1, help="One attempt of the job.")]
Paths = Annotated[
    list[str] | None,
    typer.Option("--path", help="Only this file or folder, by its path in the project. May be repeated."),
]


def apply(
    run_id: RunId, job: Job = None, attempt: Attempt = None, paths: Paths = None, as_json: Json = False
) -> None:
    """Merge an isolated job's changes, or a fleet's, into your folder. After an undo, redo them."""
    merge = partial(Supervisor.apply, job=number_or_name(job), attempt=attempt, paths=paths or None)
    show(on_run(run_id, merge), as_json, wording.applied_text)


def undo(
    run_id: RunId, job: Job = None, attempt: Attempt = None, paths: Paths = None, as_json: Json = False
) -> None:
    """Take back what a job, or a whole run, changed in your folder. What you changed since stays."""
    merge = partial(Supervisor.undo, job=number_or_name(job), attempt=attempt, paths=paths or None)
    show(on_run(run_id, merge), as_json, wording.undone_text)


def discard(run_id: RunId, job: Job = None, attempt: Attempt = None, as_json: Json = False) -> None:
    """Drop changes that are not in your folder, so that `gc` may remove their run."""
    size = on_run(run_id, partial(Supervisor.discard, job=number_or_name(job), attempt=attempt))
    show({"bytes": size}, as_json, lambda _: f"discarded {format_size(size)}")


def gc(
    keep: Annotated[
        str | None, typer.Option("--keep", "--older-than", help="Default: runs.keep. 0 keeps none.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove old runs and unused project homes, and list the unapplied work that stays. Branches are kept."""

    async def collect(supervisor: Supervisor) -> dict[str, Any]:
        age = keep or supervisor.catalog().settings.runs.keep
        seconds = 0 if age in ("0", "0s") else seconds_of("--keep", age)
        try:
            removed = await upkeep.collect(supervisor.store, supervisor.machine, seconds)
        except MurError as error:
            if error.remedy != CODES["E-STO-004"].remedy:
                raise
            remedy = f"free a little space, for one by deleting logs in {supervisor.engine.home.runs}"
            raise MurError(error.code, error.what, remedy, error.file) from None
        for run in supervisor.store.runs_with_unsaved_work():
            if not run.live and upkeep.holds_unsaved_work(supervisor.store, run):
                tell(f"kept run {run.id}: its changes cannot be saved, and are only in {run.folder}")
        unapplied = [
            {"run_id": each.run_id, "job": each.job, "project": str(each.project), "bytes": size}
            for each, size in await upkeep.unapplied(supervisor.store, supervisor.machine)
        ]
        homes = await supervisor.machine.in_thread(lasting_folders, supervisor.engine.home.root)
        return {"removed": removed, "unapplied": unapplied, "homes": [each._asdict() for each in homes]}

    show(supervised(collect), as_json, _collected_text)


def _collected_text(collected: dict[str, Any]) -> str:
    lines = [f"removed {collected['removed']} runs"]
    if collected["unapplied"]:
        lines.append("unapplied work, kept until `mur-mcp apply` or `mur-mcp discard`:")
    for each in collected["unapplied"]:
        job = "" if each["job"] is None else f" --job {each['job']}"
        lines.append(f"  {each['run_id']}{job}: {format_size(each['bytes'])} for {each['project']}")
    lines += ["each project's home, /tmp and caches:"] * bool(collected["homes"])
    for each in collected["homes"]:
        lines.append(
            f"  {each['project'] or 'jobs with no cwd'}: {format_size(each['size'])} in {each['folder']}"
        )
        lines += [
            f"    meant for your home folder, and kept until you move it: {path}" for path in each["kept"]
        ]
    return "\n".join(lines)
