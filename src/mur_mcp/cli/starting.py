"""Commands that start work and stay with it."""

import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mur_mcp.cli import inspecting
from mur_mcp.cli.common import (
    Capsules,
    Cost,
    Cwd,
    Deadline,
    Job,
    Json,
    RunId,
    Stuck,
    exit_as,
    show,
    supervised,
    tell,
)
from mur_mcp.cli.following import follow
from mur_mcp.config.catalog import Entry
from mur_mcp.config.checking import stale_line
from mur_mcp.errors import MurError
from mur_mcp.runs.logs import Log
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.types import Handle, Status
from mur_mcp.runs.request import MAX_JOBS, JobRequest, checked_limits
from mur_mcp.runs.supervisor import Supervisor
from mur_mcp.session.admission import effective_capabilities


class Isolation(StrEnum):
    none = "none"
    copy = "copy"
    worktree = "worktree"


Isolated = Annotated[
    Isolation, typer.Option(help="copy: work on a copy of the folder. worktree: also make a branch.")
]
NewId = Annotated[str | None, typer.Option(help="Your own id for the run.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Approve every tool call.")]
Iterations = Annotated[int | None, typer.Option(hidden=True)]


def _absolute(cwd: Path | None) -> str | None:
    return None if cwd is None else os.path.abspath(cwd)


def _name_stale_flag(iterations: int | None) -> None:
    if iterations is not None:
        tell(stale_line("--max-iterations", iterations, "the command line", "--deadline or --stuck"))


def _finish(
    start: Callable[[Supervisor], Awaitable[Handle]], capsules: Sequence[Path] | None, as_json: bool
) -> None:
    status = supervised(lambda supervisor: follow(supervisor, lambda: start(supervisor)), capsules)
    show(status, as_json, wording.status_text)
    raise exit_as(status)


def run(
    capsule: Annotated[str | None, typer.Argument(help="A capsule from the catalog.")] = None,
    task: Annotated[str | None, typer.Option(help="A command line, or an agent's prompt.")] = None,
    manifest: Annotated[Path | None, typer.Option(exists=True, help="A murmur.yaml to run instead.")] = None,
    explain_scope: Annotated[
        bool, typer.Option("--explain-scope", help="Show what would be enforced.")
    ] = False,
    cwd: Cwd = None,
    isolation: Isolated = Isolation.none,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    max_iterations: Iterations = None,
    yes: Yes = False,
    run_id: NewId = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run one capsule on one task, and print its output."""
    file = manifest and (manifest / "murmur.yaml" if manifest.is_dir() else manifest).resolve()
    if bool(capsule) == bool(file):
        raise MurError("E-ARG-001", "name one capsule", "pass CAPSULE or --manifest FILE")
    name = capsule or (file.parent.name if file else "")
    if explain_scope:
        return show(
            supervised(lambda supervisor: _explain(supervisor, name, file, cwd), capsules),
            as_json,
            _scope_text,
        )
    if task is None:
        raise MurError("E-ARG-001", "there is no task", "pass --task TEXT")
    _name_stale_flag(max_iterations)
    call: dict[str, Any] = {
        "limits": checked_limits(deadline, stuck, cost_usd),
        "isolation": isolation.value,
        "yes": yes,
    }

    async def work(supervisor: Supervisor) -> tuple[Status, Log]:
        request = supervisor.request(manifest=file and str(file), **call)
        status = await follow(
            supervisor, lambda: supervisor.dispatch(request, [JobRequest(name, task, _absolute(cwd))], run_id)
        )
        return status, await Log.find(supervisor.store, status["run_id"], 0, "output")

    status, log = supervised(work, capsules)
    if as_json:
        show(status, True, str)
    else:
        inspecting.print_log(log)
        job = status["jobs"][0]
        tell(
            *filter(None, (job.get("error"), job.get("advice"), job.get("branch"), job.get("diffstat"))),
            *status.get("warnings", ()),
        )
        print(status.get("settlement", ""), file=sys.stdout if status["state"] == "stopped" else sys.stderr)
    raise exit_as(status)


async def _explain(supervisor: Supervisor, name: str, file: Path | None, cwd: Path | None) -> dict[str, Any]:
    catalog = supervisor.catalog()
    entry = Entry(name, "capsule", file) if file else catalog.entry(name)
    capsule = catalog.declared(entry)
    try:
        capsule = catalog.resolved(entry)
    except MurError as error:
        tell(f"as it stands it cannot start: {error}")
    host, work = supervisor.engine.machine.host, Path(_absolute(cwd) or catalog.home.runs)
    grants = await host.explain(
        effective_capabilities(capsule), work, starts_processes=capsule.starts_processes
    )
    tell(*grants["warnings"], *capsule.warnings)
    return grants


def _scope_text(grants: dict[str, Any]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            return "".join(f"\n  {key}: {shown(inner)}" for key, inner in value.items())
        return (
            (", ".join(value) or "none")
            if isinstance(value, list | tuple)
            else str(value).replace("None", "none")
        )

    return "\n".join(f"{key}: {shown(value)}" for key, value in grants.items() if key != "warnings")


def jobs(
    tasks: Annotated[list[str] | None, typer.Argument(help="One task for each job.")] = None,
    file: Annotated[
        typer.FileText | None, typer.Option(encoding="utf-8-sig", help="One task on each line; - is stdin.")
    ] = None,
    agent: Annotated[str, typer.Option(help="The capsule that runs them.")] = "shell",
    cwd: Cwd = None,
    max_concurrency: Annotated[int, typer.Option(min=1, max=MAX_JOBS)] = 8,
    isolation: Isolated = Isolation.none,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    yes: Yes = False,
    run_id: NewId = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run a batch of tasks in parallel. With none, list recent runs."""
    if not tasks and not file:
        return inspecting.status(as_json=as_json)
    lines = [*(tasks or ()), *(line.rstrip("\n") for line in file or () if line.strip())]
    batch = [JobRequest(agent, line, _absolute(cwd)) for line in lines]
    call: dict[str, Any] = {
        "limits": checked_limits(deadline, stuck, cost_usd),
        "isolation": isolation.value,
        "yes": yes,
    }
    call["max_concurrency"] = max_concurrency
    return _finish(
        lambda supervisor: supervisor.dispatch(supervisor.request(**call), batch, run_id), capsules, as_json
    )


def fleet_run(
    name: str,
    goal_text: Annotated[
        str | None, typer.Argument(metavar="[GOAL]", help="Default: the fleet's own.")
    ] = None,
    goal: Annotated[str | None, typer.Option(help="The same as GOAL.")] = None,
    loop: Annotated[
        bool | None, typer.Option("--loop/--once", help="Default: one round with a goal, else loop.")
    ] = None,
    cwd: Cwd = None,
    isolation: Isolated = Isolation.none,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    max_iterations: Iterations = None,
    yes: Yes = False,
    run_id: NewId = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Drive a fleet to a goal."""
    _name_stale_flag(max_iterations)
    call: dict[str, Any] = {
        "limits": checked_limits(deadline, stuck, cost_usd),
        "isolation": isolation.value,
        "yes": yes,
    }
    call |= {"fleet": name, "goal": goal or goal_text, "loop": loop, "cwd": _absolute(cwd)}
    _finish(lambda supervisor: supervisor.dispatch(supervisor.request(**call), (), run_id), capsules, as_json)


def resume(
    run_id: RunId,
    job: Job = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Rerun the failed jobs, and what they skipped.")
    ] = False,
    message: Annotated[str | None, typer.Option(help="For an agent: an answer or a new instruction.")] = None,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run stopped and dead jobs again, or answer a job's question."""
    limits = checked_limits(deadline, stuck, cost_usd)

    async def work(supervisor: Supervisor) -> Handle | Status:
        start = partial(supervisor.resume, run_id, job, message, limits, failed=failed)
        return await (start() if supervisor.store.run(run_id).live else follow(supervisor, start))

    outcome = supervised(work, capsules)
    show(outcome, as_json, wording.handle_text if "follow" in outcome else wording.status_text)
    raise typer.Exit() if "follow" in outcome else exit_as(outcome)
