"""A fleet that an agent starts with its own `fleet_run` tool, in its folder and on its budget."""

import os
from collections.abc import Callable
from pathlib import Path

import anyio

from mur_mcp.errors import Refusal
from mur_mcp.job.machine import Machine
from mur_mcp.records.text import fenced
from mur_mcp.runs.planning.planner import require_fleet
from mur_mcp.runs.request import RunRequest, check_text
from mur_mcp.runs.scheduling.attempt import RunningJob
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.store import RunRecord
from mur_mcp.workspace.kept import KeptChanges
from mur_mcp.workspace.workspace import Shared

MAX_DEPTH = 3
_STOPPING_SECS = 5


def _lineage(job: RunningJob) -> list[RunningJob]:
    return [job, *(_lineage(job.run.launcher) if job.run.launcher else ())]


def _require_allowed(launcher: RunningJob, name: str) -> None:
    catalog, lineage = launcher.queued.plan.catalog, _lineage(launcher)
    fleet = catalog.fleet(name)
    require_fleet(catalog, fleet)
    if len(lineage) > MAX_DEPTH:
        raise Refusal(f"fleets may nest at most {MAX_DEPTH} deep", "do this work yourself")
    for job in lineage:
        agent = job.spec.capsule.name
        if job.queued.plan.request.fleet == name or agent in (*fleet.spec.members, fleet.spec.router):
            raise Refusal(f"fleet '{name}' would form a cycle: {agent} is part of it", "pick another")


def child_call(
    machine: Machine, launcher: RunningJob, fleet: str, goal: str | None, cwd: Path
) -> tuple[str, RunRequest]:
    """The child's id and request. It has the authority of its launcher's attempt."""
    _require_allowed(launcher, fleet)
    if goal:
        check_text(goal, "goal")
    owner = place.owner if isinstance(place := launcher.spec.place, Shared) else launcher.spec.folder
    inherited = {"via", "attended", "yes", "capsule_folders", "memory", "ports"}
    request = RunRequest(
        **launcher.queued.plan.request.model_dump(include=inherited),
        grants=launcher.spec.grants,
        fleet=fleet,
        goal=goal,
        # A place names a folder of a copy by its path in the original.
        cwd=str(KeptChanges(machine, owner).original(cwd)),
        max_concurrency=32,
        launched_by=launcher.run.reporter.run_id,
    )
    return f"fleet-{os.urandom(5).hex()}", request


async def wait_for(child: RunDriver, launcher: RunningJob, server_is_leaving: Callable[[], bool]) -> None:
    """The child ends when its launcher does."""
    try:
        await child.ended.wait()
    finally:
        if not child.closed:
            deadline = launcher.deadline
            child.halt(launcher.stop or (deadline[1] if deadline else child.reporter.stop_for("cancelled")))
            with anyio.move_on_after(0 if server_is_leaving() else _STOPPING_SECS, shield=True):
                await child.ended.wait()


def report(child: RunRecord, launcher: RunningJob) -> str:
    if child.state != "done":
        started = f"started by {launcher.spec.capsule.name} as run {child.id}"
        launcher.run.reporter.warn(f"fleet {child.fleet}, {started}: {child.settlement}")
    lines = (f"run {child.id} — state: {child.state}", child.settlement, *child.warnings)
    return "\n".join([*filter(None, lines), fenced((child.result or "")[-12_000:])])
