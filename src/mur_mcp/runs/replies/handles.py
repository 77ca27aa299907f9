"""The reply to a dispatch."""

from collections.abc import Sequence
from typing import Any

from mur_mcp.errors import MurError
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.replies.sizing import fitting_warnings, timestamp
from mur_mcp.runs.request import JobRequest, RunRequest, Via
from mur_mcp.runs.store.reader import RunRecord


def _handle(run_id: str, status: str, via: Via) -> dict[str, Any]:
    follow = (
        f"mur_job_status run_id={run_id} wait_seconds=45"
        if via == "mcp"
        else f"mur-mcp status {run_id} --wait 45"
    )
    return {"run_id": run_id, "status": status, "follow": follow}


def _subject(request: RunRequest, jobs: Sequence[JobRequest]) -> dict[str, Any]:
    return {"fleet": request.fleet} if request.fleet else {"jobs": len(jobs)}


def dispatched(plan: Plan, jobs: Sequence[JobRequest], *, resumed: bool = False) -> dict[str, Any]:
    request = plan.request
    handle = _handle(plan.run_id, "dispatched", request.via) | _subject(request, jobs)
    without_cwd = request.cwd is None if request.fleet else any(job.cwd is None for job in jobs)
    if without_cwd and not resumed:
        handle["note"] = "no cwd was given, so the work happens in a new, empty folder"
    if plan.warnings:
        handle["warnings"] = fitting_warnings(plan.warnings, 6000)
    return handle


def existing(run: RunRecord, request: RunRequest, jobs: Sequence[JobRequest]) -> dict[str, Any]:
    """A repeated call finds its live run. All else is refused, so no old result passes for new."""
    if run.live and run.digest == request.digest(jobs):
        handle = _handle(run.id, "existing", request.via) | _subject(request, jobs)
        return handle | ({"warnings": fitting_warnings(run.warnings, 6000)} if run.warnings else {})
    how = "is running another call" if run.live else "has ended" if run.ended_at else "lost its server"
    raise MurError(
        "E-ARG-003", f"run_id {run.id} is in use: that run began at {timestamp(run.started_at)} and {how}"
    )


def answered(run: RunRecord, via: Via) -> dict[str, Any]:
    return _handle(run.id, "dispatched", via) | {"note": "the job has its answer and is going on"}
