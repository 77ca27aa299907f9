"""Commands that look at runs, answer them or stop them, whichever process owns them."""

from functools import partial
from typing import Annotated, Any

import typer

from mur_mcp.cli import common
from mur_mcp.cli.common import Job, Json, RunId, on_run, report, show, supervised, tell
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.mcp.arguments import number_or_name
from mur_mcp.records.text import inert, one_line, visible
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.types import Status
from mur_mcp.runs.supervisor import Supervisor, Until

Reason = Annotated[str | None, typer.Option(help="What the agent is told.")]
FleetName = Annotated[
    str, typer.Argument(help="A fleet, or a run's id.", autocompletion=common.complete_fleet)
]


def status(
    run_id: common.AnyRun = None,
    wait: common.Wait = 0,
    until: Annotated[Until, typer.Option(help="failure: the wait also ends when a job has failed.")] = "end",
    shown: common.Shown = "all",
    cursor: Annotated[str | None, typer.Option(help="next_cursor, for more.")] = None,
    as_json: Json = False,
) -> None:
    """Show a run, or with none, recent runs."""
    if run_id is None:
        show(supervised(lambda supervisor: supervisor.recent(cursor)), as_json, wording.recent_text)
    else:
        reading = partial(Supervisor.status, wait=wait, cursor=cursor, until=until, show=shown)
        report(on_run(run_id, reading), as_json, shown)


def cancel(run_id: RunId, job: Job = None, as_json: Json = False) -> None:
    """Stop a run, or one job, with all its processes."""
    show(on_run(run_id, partial(Supervisor.cancel, job=number_or_name(job))), as_json, wording.status_text)


def _decide(name: str, job: str | None, as_json: bool, approved: bool, reason: str | None = None) -> None:
    async def decide(supervisor: Supervisor, run_id: str) -> dict[str, Any]:
        asking = supervisor.questions(run_id, number_or_name(job))
        if not (askers := [asker for asker in asking if asker.question_kind == "approval"]):
            what = f"nothing in run {run_id} waits for approval"
            raise MurError("E-ARG-006", what, f"see: mur-mcp status {run_id}")
        if len(askers) > 1:
            listed = [f"\n  --job {each.job}: {one_line(each.question or '', 200)}" for each in askers[:20]]
            remedy = f"name one:{''.join(listed)}"
            raise MurError("E-ARG-001", f"{len(askers)} jobs wait for approval", remedy)
        tell(visible(askers[0].question or ""))
        await supervisor.answer(run_id, askers[0], approved=approved, text=reason)
        return {"run_id": run_id, "job": askers[0].job, "approved": approved}

    verdict = "approved" if approved else "denied"
    show(on_run(name, decide), as_json, f"{verdict}: run {{run_id}}, job {{job}}".format_map)


def approve(run_id: RunId, job: Job = None, as_json: Json = False) -> None:
    """Allow the tool call or the grants that a job is waiting on."""
    _decide(run_id, job, as_json, approved=True)


def deny(run_id: RunId, job: Job = None, reason: Reason = None, as_json: Json = False) -> None:
    """Refuse the tool call or the grants that a job is waiting on."""
    _decide(run_id, job, as_json, approved=False, reason=reason)


def _fleet_runs(supervisor: Supervisor, name: str) -> list[str]:
    """The fleet's live runs, or else its latest. A run's id also names that run."""
    runs = supervisor.store.fleet_runs(inert(name))
    if not runs:
        fleets = supervisor.catalog().fleet_entries()
        remedy = f"start it: mur-mcp fleet run {name}" if name in fleets else nearest(name, fleets)
        raise MurError("E-ARG-002", f"no run recorded for fleet {quoted(name)}", remedy)
    return [run.id for run in runs if run.live] or [runs[0].id]


def fleet_status(name: FleetName, as_json: Json = False) -> None:
    """Show a fleet's latest run."""
    report(supervised(lambda supervisor: supervisor.status(_fleet_runs(supervisor, name)[0])), as_json)


def fleet_stop(name: FleetName, as_json: Json = False) -> None:
    """Stop a fleet's live runs."""

    async def stop(supervisor: Supervisor) -> Status:
        stopped = [await supervisor.cancel(run_id) for run_id in _fleet_runs(supervisor, name)]
        return stopped[0]

    show(supervised(stop), as_json, wording.status_text)
