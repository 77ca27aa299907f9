"""Commands that start work and stay with it."""

import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mur_mcp.cli import flow, inspecting, scope
from mur_mcp.cli.common import (
    Capsules,
    Cost,
    Cwd,
    Deadline,
    Json,
    Shown,
    Stuck,
    exit_as,
    show,
    supervised,
    tell,
)
from mur_mcp.cli.following import follow
from mur_mcp.cli.naming import Job, RunId, complete_capsule, complete_fleet, job_named, on_run
from mur_mcp.cli.output import print_log
from mur_mcp.config.checking import stale_line
from mur_mcp.errors import MurError
from mur_mcp.runs.logs import Log
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.types import Handle, Show, Status
from mur_mcp.runs.request import MAX_JOBS, MAX_RETRIES, Isolation, Ports, checked_limits
from mur_mcp.runs.supervisor import Supervisor

Isolated = Annotated[
    Isolation | None, typer.Option(help="copy: work on a copy of the folder. worktree: also make a branch.")
]
PortsFlag = Annotated[Ports | None, typer.Option("--ports", help="private: each job has its own localhost.")]
Retries = Annotated[int | None, typer.Option(min=0, max=MAX_RETRIES, help="Reruns of a failed command.")]
Memory = Annotated[str | None, typer.Option(help="Each job's bound, such as 8G.")]
Terminal = Annotated[
    bool, typer.Option("--terminal", help="Give it a pty; `resume --message` types into it.")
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
    start: Callable[[Supervisor], Awaitable[Handle]],
    capsules: Sequence[Path] | None,
    as_json: bool,
    shown: Show = "all",
) -> None:
    status = supervised(lambda supervisor: follow(supervisor, lambda: start(supervisor), shown), capsules)
    show(status, as_json, wording.status_text)
    raise exit_as(status)


def run(
    capsule: Annotated[
        str | None,
        typer.Argument(help="A capsule, or the path of a murmur.yaml.", autocompletion=complete_capsule),
    ] = None,
    task: Annotated[str | None, typer.Option(help="A command line, or an agent's prompt.")] = None,
    manifest: Annotated[Path | None, typer.Option(exists=True, help="A murmur.yaml to run instead.")] = None,
    explain_scope: Annotated[
        bool, typer.Option("--explain-scope", help="Show what would be enforced.")
    ] = False,
    cwd: Cwd = None,
    isolation: Isolated = None,
    ports: PortsFlag = None,
    ready: Annotated[str | None, typer.Option(help="port:N or output:TEXT makes it a service.")] = None,
    terminal: Terminal = False,
    retries: Retries = None,
    memory: Memory = None,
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
    if capsule and not manifest and ("/" in capsule or capsule.endswith((".yaml", ".yml"))):
        capsule, manifest = (None, Path(capsule)) if os.path.exists(capsule) else (capsule, None)
    file = manifest and (manifest / "murmur.yaml" if manifest.is_dir() else manifest).resolve()
    if bool(capsule) == bool(file):
        raise MurError("E-ARG-001", "name one capsule", "pass CAPSULE or --manifest FILE")
    name = capsule or (file.parent.name if file else "")
    if explain_scope:
        return show(
            supervised(lambda supervisor: scope.explain(supervisor, name, file, cwd), capsules),
            as_json,
            scope.scope_text,
        )
    if task is None:
        raise MurError("E-ARG-001", "there is no task", "pass --task TEXT")
    _name_stale_flag(max_iterations)
    flags: dict[str, Any] = {
        "agent": name,
        "cwd": _absolute(cwd),
        "isolation": isolation,
        "ports": ports,
        "yes": yes,
    }
    flags |= {
        "retries": retries,
        "memory": memory,
        "deadline": deadline,
        "stuck": stuck,
        "cost_usd": cost_usd,
    }
    given = flow.batch_arguments(None, [{"description": task, "ready": ready, "terminal": terminal}], flags)

    told: set[str] = set()

    async def work(supervisor: Supervisor) -> tuple[Status, Log]:
        request = supervisor.request(manifest=file and str(file), **given.options)
        status = await follow(
            supervisor, lambda: supervisor.dispatch(request, given.batch, run_id), told=told
        )
        return status, await Log.find(supervisor.store, status["run_id"], 0, "output")

    status, log = supervised(work, capsules)
    if as_json:
        show(status, True, str)
    else:
        print_log(log)
        job = status["jobs"][0]
        tell(
            *filter(None, (job.get("error"), job.get("advice"), job.get("branch"), job.get("diffstat"))),
            *(warning for warning in status.get("warnings", ()) if warning not in told),
        )
        print(status.get("settlement", ""), file=sys.stdout if status["state"] == "stopped" else sys.stderr)
    raise exit_as(status)


def jobs(
    tasks: Annotated[list[str] | None, typer.Argument(help="One task for each job.")] = None,
    file: Annotated[
        typer.FileText | None, typer.Option(encoding="utf-8-sig", help="One task on each line; - is stdin.")
    ] = None,
    flow_file: Annotated[
        Path | None, typer.Option("--flow", help="A YAML file with the keys of parallel_jobs.")
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(help="The capsule that runs them. Default: shell.", autocompletion=complete_capsule),
    ] = None,
    name: Annotated[list[str] | None, typer.Option(help="The name of the next task, in their order.")] = None,
    after: Annotated[list[str] | None, typer.Option(metavar="NAME=A,B", help="NAME follows A and B.")] = None,
    ready: Annotated[
        list[str] | None, typer.Option(metavar="NAME=port:N", help="Or NAME=output:TEXT. NAME is a service.")
    ] = None,
    terminal: Terminal = False,
    cwd: Cwd = None,
    max_concurrency: Annotated[int | None, typer.Option(min=1, max=MAX_JOBS, help="Default: 8.")] = None,
    isolation: Isolated = None,
    ports: PortsFlag = None,
    fail_fast: Annotated[bool | None, typer.Option(help="The first failure stops the rest.")] = None,
    retries: Retries = None,
    memory: Memory = None,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    yes: Yes = False,
    run_id: NewId = None,
    shown: Shown = "all",
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run a batch of tasks, or a flow. With neither, list recent runs."""
    if not (tasks or file or flow_file):
        return inspecting.status(as_json=as_json)
    lines = [*(tasks or ()), *(line.rstrip("\n") for line in file or () if line.strip())]
    flags: dict[str, Any] = {"agent": agent, "cwd": _absolute(cwd), "isolation": isolation, "ports": ports}
    flags |= {
        "max_concurrency": max_concurrency,
        "fail_fast": fail_fast,
        "retries": retries,
        "memory": memory,
    }
    flags |= {"deadline": deadline, "stuck": stuck, "cost_usd": cost_usd, "run_id": run_id, "yes": yes}
    described = flow.described_jobs(lines, name or (), after or (), ready or (), terminal)
    given = flow.batch_arguments(flow_file, described, flags)
    return _finish(
        lambda supervisor: supervisor.dispatch(
            supervisor.request(**given.options), given.batch, given.run_id
        ),
        capsules,
        as_json,
        shown,
    )


def fleet_run(
    name: Annotated[str, typer.Argument(autocompletion=complete_fleet)],
    goal_text: Annotated[
        str | None, typer.Argument(metavar="[GOAL]", help="Default: the fleet's own.")
    ] = None,
    goal: Annotated[str | None, typer.Option(help="The same as GOAL.")] = None,
    loop: Annotated[
        bool | None, typer.Option("--loop/--once", help="Default: one round with a goal, else loop.")
    ] = None,
    cwd: Cwd = None,
    isolation: Isolated = None,
    ports: PortsFlag = None,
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
        "isolation": isolation or "none",
        "ports": ports or "shared",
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
    message: Annotated[
        str | None, typer.Option(help="An answer or instruction, or a line for a terminal.")
    ] = None,
    deadline: Deadline = None,
    stuck: Stuck = None,
    cost_usd: Cost = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run stopped and dead jobs again, or answer a job's question."""
    limits = checked_limits(deadline, stuck, cost_usd)

    async def work(supervisor: Supervisor, run_id: str) -> Handle | Status:
        start = partial(supervisor.resume, run_id, job_named(job), message, limits, failed=failed)
        return await (start() if supervisor.store.run(run_id).live else follow(supervisor, start))

    outcome = on_run(run_id, work, capsules)
    show(outcome, as_json, wording.handle_text if "follow" in outcome else wording.status_text)
    raise typer.Exit() if "follow" in outcome else exit_as(outcome)
