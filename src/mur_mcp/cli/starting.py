"""Commands that start work, from flags or a flow file, and stay with it until it ends."""

import inspect
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from mur_mcp.cli import common, inspecting, setting_up
from mur_mcp.cli.common import Capsules, Json, attended, on_run, report, show, supervised, tell
from mur_mcp.cli.output import print_log
from mur_mcp.config import yaml_file
from mur_mcp.config.yaml_file import stale_line
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.files import real
from mur_mcp.mcp.arguments import FleetRun, Job, ParallelJobs, number_or_name, parse, with_absolute_paths
from mur_mcp.records.text import visible
from mur_mcp.runs.logs import Log, Query
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.status import answer_with
from mur_mcp.runs.replies.types import Handle, Show, Status
from mur_mcp.runs.request import MAX_JOBS, MAX_RETRIES, Isolation, Ports, checked_limits
from mur_mcp.runs.store import JobRecord
from mur_mcp.runs.supervisor import Supervisor

_RECHECK_SECS = 1
_SERVING = "only services are left, and they are ready; Ctrl-C stops them"

Retries = Annotated[int | None, typer.Option(min=0, max=MAX_RETRIES, help="Reruns of a failed command.")]
Memory = Annotated[str | None, typer.Option(help="Each job's bound, such as 8G.")]
Terminal = Annotated[bool, typer.Option("--terminal", help="Give it a pty; `resume --message` types in.")]
Flags = dict[str, Any]


def _run_flags(
    cwd: Annotated[
        Path | None, typer.Option(help="The folder to work in. Default: a new, empty one.")
    ] = None,
    isolation: Annotated[
        Isolation | None,
        typer.Option(help="copy: work on a copy of the folder. worktree: also make a branch."),
    ] = None,
    ports: Annotated[Ports | None, typer.Option(help="private: each job has its own localhost.")] = None,
    deadline: common.Deadline = None,
    stuck: common.Stuck = None,
    cost_usd: common.Cost = None,
    grant_read: Annotated[list[Path] | None, typer.Option(help="Another path that jobs may read.")] = None,
    grant_write: Annotated[list[Path] | None, typer.Option(help="Another path that jobs may write.")] = None,
    grant_env: Annotated[list[str] | None, typer.Option(help="A variable of yours that jobs get.")] = None,
    max_iterations: Annotated[int | None, typer.Option(hidden=True)] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve every tool call.")] = False,
    run_id: Annotated[str | None, typer.Option(help="Your own id for the run.")] = None,
) -> Flags:
    """The flags of every command that starts a run, as a tool's arguments."""
    if max_iterations is not None:
        tell(stale_line("--max-iterations", max_iterations, "the command line", "--deadline or --stuck"))
    grants = {"read": grant_read, "write": grant_write, "env": grant_env}
    place: Flags = {"grants": with_absolute_paths(grants) if any(grants.values()) else None}
    place |= {"cwd": cwd and os.path.abspath(cwd), "isolation": isolation, "ports": ports}
    return place | {"deadline": deadline, "stuck": stuck, "cost_usd": cost_usd, "yes": yes, "run_id": run_id}


def _with_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the parameters of `_run_flags` in place of the command's first, which gets their result."""
    shared, own = inspect.signature(_run_flags).parameters, inspect.signature(command).parameters

    def joined(**given: Any) -> None:
        command(_run_flags(**{name: given.pop(name) for name in shared}), **given)

    joined.__name__, joined.__doc__ = command.__name__, command.__doc__
    vars(joined)["__signature__"] = inspect.Signature([*own.values(), *shared.values()][1:])
    return joined


@_with_run_flags
def run(
    flags: Flags,
    capsule: Annotated[
        str | None,
        typer.Argument(
            help="A capsule, or the path of a murmur.yaml.", autocompletion=common.complete_capsule
        ),
    ] = None,
    task: Annotated[str | None, typer.Option(help="A command line, or an agent's prompt.")] = None,
    manifest: Annotated[Path | None, typer.Option(exists=True, help="A murmur.yaml to run instead.")] = None,
    explain_scope: Annotated[bool, typer.Option("--explain-scope", help="Show what is enforced.")] = False,
    ready: Annotated[str | None, typer.Option(help="port:N, output:TEXT, command:CMD or a URL.")] = None,
    terminal: Terminal = False,
    retries: Retries = None,
    memory: Memory = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run one capsule on one task, and print its output."""
    if capsule and not manifest and ("/" in capsule or capsule.endswith((".yaml", ".yml"))):
        capsule, manifest = (None, Path(capsule)) if os.path.exists(capsule) else (capsule, None)
    file = manifest and real(manifest / "murmur.yaml" if manifest.is_dir() else manifest)
    if bool(capsule) == bool(file):
        raise MurError("E-ARG-001", "name one capsule", "pass CAPSULE or --manifest FILE")
    name = capsule or (file.parent.name if file else "")
    if explain_scope:
        scope = supervised(partial(setting_up.explain, name=name, file=file, cwd=flags["cwd"]), capsules)
        return show(scope, as_json, setting_up.scope_text)
    if task is None:
        raise MurError("E-ARG-001", "there is no task", "pass --task TEXT")
    job = {"description": task, "agent": name, "ready": ready, "terminal": terminal}
    given, told = (
        parse(ParallelJobs, flags | {"retries": retries, "memory": memory, "jobs": [job]}),
        set[str](),
    )

    async def work(supervisor: Supervisor) -> tuple[Status, Log]:
        request = supervisor.request(manifest=file and str(file), **given.options)
        status = await _follow(supervisor, supervisor.dispatch(request, given.batch, given.run_id), told)
        return status, await Log.find(supervisor.store, Query(status["run_id"]))

    status, log = supervised(work, capsules)
    if as_json:
        report(status, as_json)
    print_log(log)
    ended = status["jobs"][0]
    tell(ended.get("error"), ended.get("advice"), ended.get("branch"), ended.get("diffstat"))
    tell(*(warning for warning in status.get("warnings", ()) if warning not in told))
    print(status.get("settlement", ""), file=sys.stdout if status["state"] == "stopped" else sys.stderr)
    raise typer.Exit(int(status["state"] != "done"))


@_with_run_flags
def jobs(
    flags: Flags,
    tasks: Annotated[list[str] | None, typer.Argument(help="One task for each job.")] = None,
    file: Annotated[
        typer.FileText | None, typer.Option(encoding="utf-8-sig", help="One task on each line; - is stdin.")
    ] = None,
    flow: Annotated[Path | None, typer.Option(help="A YAML file with the keys of parallel_jobs.")] = None,
    agent: Annotated[
        str | None,
        typer.Option(help="Their capsule. Default: shell.", autocompletion=common.complete_capsule),
    ] = None,
    name: Annotated[list[str] | None, typer.Option(help="The name of the next task, in their order.")] = None,
    after: Annotated[list[str] | None, typer.Option(metavar="NAME=A,B", help="NAME follows A and B.")] = None,
    ready: Annotated[
        list[str] | None, typer.Option(metavar="NAME=port:N", help="Or another `ready`. NAME is a service.")
    ] = None,
    terminal: Terminal = False,
    max_concurrency: Annotated[int | None, typer.Option(min=1, max=MAX_JOBS, help="Default: 8.")] = None,
    fail_fast: Annotated[bool | None, typer.Option(help="The first failure stops the rest.")] = None,
    retries: Retries = None,
    memory: Memory = None,
    shown: common.Shown = "all",
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run a batch of tasks, or a flow. With neither, list recent runs."""
    if not (tasks or file or flow):
        return inspecting.status(as_json=as_json)
    lines = [*(tasks or ()), *(line.rstrip("\n") for line in file or () if line.strip())]
    flags |= {"agent": agent, "max_concurrency": max_concurrency, "fail_fast": fail_fast}
    flags |= {"retries": retries, "memory": memory}
    described = _described_jobs(lines, name or (), after or (), ready or (), terminal)
    if flow and described:
        raise MurError("E-ARG-001", "a flow names its own jobs", "pass --flow or tasks, not both")
    given = _read_flow(flow, flags) if flow else parse(ParallelJobs, flags | {"jobs": described})
    return _finish(given, given.options, capsules, as_json, shown)


@_with_run_flags
def fleet_run(
    flags: Flags,
    name: Annotated[str, typer.Argument(autocompletion=common.complete_fleet)],
    goal_text: Annotated[str | None, typer.Argument(metavar="[GOAL]", help="Default: its own.")] = None,
    goal: Annotated[str | None, typer.Option(help="The same as GOAL.")] = None,
    loop: Annotated[bool | None, typer.Option("--loop/--once", help="Default: once with a goal.")] = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Drive a fleet to a goal."""
    yes = flags.pop("yes")
    given = parse(FleetRun, flags | {"fleet": name, "goal": goal or goal_text, "loop": loop})
    _finish(given, given.options | {"yes": yes}, capsules, as_json)


def resume(
    run_id: common.RunId,
    job: common.Job = None,
    failed: Annotated[bool, typer.Option("--failed", help="Rerun the failed and skipped jobs.")] = False,
    message: Annotated[str | None, typer.Option(help="For an agent, or a line for a terminal.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Restart a running service.")] = False,
    wait: Annotated[
        float, typer.Option("--wait", "--wait-seconds", min=0, help="For a terminal's answer.")
    ] = 0,
    deadline: common.Deadline = None,
    stuck: common.Stuck = None,
    cost_usd: common.Cost = None,
    capsules: Capsules = None,
    as_json: Json = False,
) -> None:
    """Run stopped and dead jobs again, or answer a job's question."""
    limits = checked_limits(deadline, stuck, cost_usd)

    async def work(supervisor: Supervisor, run_id: str) -> Handle | Status:
        resuming = partial(supervisor.resume, failed=failed, restart=restart, wait=wait)
        start = resuming(run_id, number_or_name(job), message, limits)
        return await (start if supervisor.store.run(run_id).live else _follow(supervisor, start, set()))

    if "follow" not in (outcome := on_run(run_id, work, capsules)):
        report(outcome, as_json)
    show(outcome, as_json, wording.handle_text)


def _read_flow(flow: Path, flags: Flags) -> ParallelJobs:
    """A flag that was given outweighs the file's key. A flow may have come with a cloned repository."""
    data = yaml_file.read(flow)
    if data.get("yes") and not flags["yes"]:
        what = "a file cannot approve tool calls"
        raise MurError("E-ARG-001", what, "pass --yes, or remove `yes`", str(flow))
    if data.get("grants") and not flags["grants"]:
        remedy = "pass them as --grant-read, --grant-write or --grant-env, or remove `grants`"
        raise MurError("E-ARG-001", "a file cannot grant anything", remedy, str(flow))
    try:
        given = parse(ParallelJobs, data | {key: value for key, value in flags.items() if value is not None})
    except MurError as error:
        raise MurError(error.code, error.what, error.remedy, str(flow)) from None
    # So that a flow works from any folder, and on any machine that has its project.
    holders: list[ParallelJobs | Job] = [given, *given.jobs]
    for holder in holders:
        holder.cwd = holder.cwd and os.path.abspath(flow.parent / os.path.expanduser(holder.cwd))
    return given


def _described_jobs(
    tasks: Sequence[str], names: Sequence[str], after: Sequence[str], ready: Sequence[str], terminal: bool
) -> list[Flags]:
    if len(names) > len(tasks) or (not tasks and (after or ready or terminal)):
        what = "--name, --after, --ready and --terminal are for tasks"
        raise MurError("E-ARG-001", what, "give each its task")
    jobs: list[Flags] = [{"description": task, "terminal": terminal, "after": []} for task in tasks]
    for job, name in zip(jobs, names, strict=False):
        job["name"] = name
    for index, leaders in _assignments("--after", after, names):
        jobs[index]["after"] += leaders.split(",")
    for index, condition in _assignments("--ready", ready, names):
        jobs[index]["ready"] = condition
    return jobs


def _assignments(flag: str, values: Sequence[str], names: Sequence[str]) -> Iterator[tuple[int, str]]:
    for value in values:
        name, equals, assigned = value.partition("=")
        if not equals or name not in names:
            remedy = f"write NAME=VALUE, for a job that has a --name; {nearest(name, names)}"
            raise MurError("E-ARG-001", f"{flag} {quoted(value)} names no job", remedy)
        yield names.index(name), assigned


def _finish(
    given: ParallelJobs | FleetRun, options: Flags, capsules: Capsules, as_json: bool, shown: Show = "all"
) -> None:
    async def work(supervisor: Supervisor) -> Status:
        batch = given.batch if isinstance(given, ParallelJobs) else ()
        start = supervisor.dispatch(supervisor.request(**options), batch, given.run_id)
        return await _follow(supervisor, start, set(), shown)

    report(supervised(work, capsules), as_json, shown)


async def _follow(
    supervisor: Supervisor, start: Awaitable[Handle], told: set[str], shown: Show = "all"
) -> Status:
    """Returns the last status. Ctrl-C cancels the run; any other signal ends it as a server's exit.

    The warnings that it prints on the way are added to `told`.
    """
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        handle = await start
        run_id = handle["run_id"]
        told.update(handle.get("warnings", ()))
        tell(f"run {run_id}: {handle['status']}", handle.get("note"), *handle.get("warnings", ()))

        async def obey_signals() -> None:
            async for number in signals:
                if number == signal.SIGINT:
                    await supervisor.cancel(run_id)
                else:
                    await supervisor.engine.leave(0.15)
                    helpers.cancel_scope.cancel()

        async with anyio.create_task_group() as helpers:
            helpers.start_soon(obey_signals)
            await _until_ended(supervisor, run_id, told)
            helpers.cancel_scope.cancel()
    return await supervisor.status(run_id, show=shown)


async def _until_ended(supervisor: Supervisor, run_id: str, told: set[str]) -> None:
    while (status := await supervisor.status(run_id, _RECHECK_SECS))["liveness"] in ("alive", "stalled"):
        tell(*(warning for warning in status.get("warnings", ()) if warning not in told))
        told.update(status.get("warnings", ()))
        for asker in supervisor.questions(run_id):
            if asker.question_id not in told:
                told.add(asker.question_id or "")
                await _put_question(supervisor, run_id, asker)
        if "ready" in status and _SERVING not in told:
            told.add(_SERVING)
            tell(_SERVING, *(job.get("url") for job in status["jobs"]))
        # A wait on such a run returns at once.
        if status["state"] == "blocked" or "ready" in status:
            await anyio.sleep(0.05 if status["state"] == "blocked" else 0.25)


async def _put_question(supervisor: Supervisor, run_id: str, asker: JobRecord) -> None:
    approval = asker.question_kind == "approval"
    tell(f"job {asker.job} asks: {visible(asker.question or '')}")
    if not attended():
        return tell(f"answer it with: {answer_with('cli', run_id, asker)}")
    print("allow it? [y/N] " if approval else "answer: ", end="", file=sys.stderr, flush=True)
    # It may be answered elsewhere, or the run may end, while we wait.
    while asker.question_id in [other.question_id for other in supervisor.questions(run_id)]:
        with anyio.move_on_after(0.2), suppress(MurError):
            await anyio.wait_readable(sys.stdin)
            line = sys.stdin.readline().strip()
            approved = not approval or line.lower() in ("y", "yes")
            with anyio.CancelScope(shield=True):
                await supervisor.answer(run_id, asker, approved=approved, text=None if approval else line)
            break
    return None
