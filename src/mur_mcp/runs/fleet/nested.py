"""A fleet that an agent starts with its own `fleet_run` tool."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from mur_mcp.config.limits import Limits
from mur_mcp.errors import Refusal
from mur_mcp.runs.planning import access
from mur_mcp.runs.request import check_text
from mur_mcp.runs.scheduling.seat import Seat
from mur_mcp.session.fence import fenced

if TYPE_CHECKING:
    from mur_mcp.runs.scheduling.engine import Engine

MAX_DEPTH = 3


def _lineage(seat: Seat) -> list[Seat]:
    return [seat, *(_lineage(seat.run.launcher) if seat.run.launcher else ())]


def _require_allowed(launcher: Seat, name: str) -> None:
    catalog, lineage = launcher.run.plan.catalog, _lineage(launcher)
    fleet = catalog.fleet(name)
    access.require_fleet(catalog, fleet)
    if len(lineage) > MAX_DEPTH:
        raise Refusal(f"fleets may nest at most {MAX_DEPTH} deep", "do this work yourself")
    for seat in lineage:
        if seat.run.plan.request.fleet == name or seat.spec.capsule.name in (
            *fleet.spec.members,
            fleet.spec.router,
        ):
            raise Refusal(
                f"fleet '{name}' would form a cycle: {seat.spec.capsule.name} is part of it", "pick another"
            )


async def run_nested(engine: "Engine", launcher: Seat, fleet: str, goal: str | None, cwd: Path) -> str:
    """It works in the launcher's folder, spends from its purse, and ends when the launcher does."""
    _require_allowed(launcher, fleet)
    if goal:
        check_text(goal, "goal")
    call = {
        "fleet": fleet,
        "goal": goal,
        "cwd": str(cwd),
        "loop": None,
        "isolation": "none",
        "manifest": None,
    }
    request = launcher.run.plan.request.model_copy(update=call | {"limits": Limits(), "max_concurrency": 32})
    plan = await engine.plan(f"fleet-{os.urandom(5).hex()}", request, (), nested=True)
    child = await engine.start(plan, (), launcher)
    assert child
    try:
        await child.ended.wait()
    finally:
        if not child.closed:
            deadline = launcher.spec.deadline
            child.halt(launcher.stop or (deadline[1] if deadline else child.stop_for("cancelled")))
            with anyio.move_on_after(0 if engine.leaving else 5, shield=True):
                await child.ended.wait()
    record = engine.store.run(child.id)
    if record.state != "done":
        launcher.run.warn(
            f"fleet {fleet}, started by {launcher.spec.capsule.name} as run {record.id}: {record.settlement}"
        )
    lines = (f"run {record.id} — state: {record.state}", record.settlement, *record.warnings)
    return "\n".join([*filter(None, lines), fenced((record.result or "")[-12_000:])])
