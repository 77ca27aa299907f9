"""The reply to a dispatch."""

from collections.abc import Sequence

from mur_mcp.errors import MurError
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.replies.sizing import fitting_warnings, timestamp
from mur_mcp.runs.replies.types import Handle
from mur_mcp.runs.request import JobRequest, RunRequest, Via
from mur_mcp.runs.store import RunRecord


def _handle(run_id: str, status: str, via: Via, *, is_batch: bool = False) -> Handle:
    follow = f"mur_job_status run_id={run_id} wait_seconds=45{' show=problems' * is_batch}"
    return {
        "run_id": run_id,
        "status": status,
        "follow": follow if via == "mcp" else f"mur-mcp status {run_id} --wait 45",
    }


def _for_call(
    run_id: str, status: str, request: RunRequest, jobs: int, total: int, warnings: Sequence[str]
) -> Handle:
    handle = _handle(run_id, status, request.via, is_batch=total > 1 and not request.fleet)
    if request.fleet:
        handle["fleet"] = request.fleet
    else:
        handle["jobs"] = jobs
    if warnings:
        handle["warnings"] = fitting_warnings(warnings, 6000)
    return handle


def dispatched(plan: Plan, jobs: Sequence[JobRequest], *, resumed_of: int | None = None) -> Handle:
    """`resumed_of` is the size of a run of which `jobs` run again."""
    request = plan.request
    handle = _for_call(plan.run_id, "dispatched", request, len(jobs), resumed_of or len(jobs), plan.warnings)
    without_cwd = request.cwd is None if request.fleet else any(job.cwd is None for job in jobs)
    if without_cwd and resumed_of is None:
        handle["note"] = "no cwd was given, so the work happens in a new, empty folder"
        handle["note"] += "; pass --cwd . to work here" * (request.via == "cli")
    return handle


def existing(run: RunRecord, request: RunRequest, jobs: Sequence[JobRequest]) -> Handle:
    """A repeated call finds its live run. All else is refused, so no old result passes for new."""
    if run.live and run.digest == request.digest(jobs):
        return _for_call(run.id, "existing", request, len(jobs), len(jobs), run.warnings)
    how = "is running another call" if run.live else "has ended" if run.ended_at else "lost its server"
    raise MurError(
        "E-ARG-003", f"run_id {run.id} is in use: that run began at {timestamp(run.started_at)} and {how}"
    )


def continued(run: RunRecord, via: Via, note: str) -> Handle:
    return {**_handle(run.id, "dispatched", via), "note": note}
