"""What the commands share: options, a supervisor, the names of runs and jobs, and printing."""

import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import anyio
import typer

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.units import parse_duration
from mur_mcp.config.yaml_file import NAME
from mur_mcp.errors import MurError, first_error, quoted
from mur_mcp.records.text import inert
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.types import Show, Status
from mur_mcp.runs.store import Store
from mur_mcp.runs.supervisor import Supervisor, open_supervisor

T = TypeVar("T")
_MOST_CHOICES = 30

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Capsules = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="Another folder of capsules and fleets."),
]
Deadline = Annotated[str | None, typer.Option(help="A time limit, such as 90s or 1h30m.")]
Stuck = Annotated[str | None, typer.Option(help="Stop an agent after this long without progress, or `off`.")]
Cost = Annotated[float | None, typer.Option("--cost-usd", "--budget-usd", help="A spending cap, in dollars.")]
Wait = Annotated[float, typer.Option("--wait", "--wait-seconds", min=0, help="Seconds to wait, at most.")]
Shown = Annotated[Show, typer.Option("--show", help="problems: only those. details: times, memory, folders.")]


def attended() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def supervised(work: Callable[[Supervisor], Awaitable[T]], capsules: Sequence[Path] | None = None) -> T:
    async def run() -> T:
        home = Home.from_environment()
        async with open_supervisor(home, "cli", capsules or (), attended=attended()) as supervisor:
            return await work(supervisor)

    with first_error():
        return anyio.run(run)


def show(fields: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(fields, indent=2, default=str) if as_json else inert(as_text(fields)))


def tell(*lines: str | None) -> None:
    for line in filter(None, lines):
        print(inert(line), file=sys.stderr, flush=True)


def seconds_of(flag: str, duration: str | float) -> float:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise MurError("E-ARG-001", f"{flag}: {error}") from None


def report(status: Status, as_json: bool, shown: Show = "all") -> NoReturn:
    """Prints a run's status, and exits with 1 if the run is in trouble."""
    show(status, as_json, partial(wording.status_text, details=shown == "details"))
    trouble = status["state"] in ("failed", "stopped", "abandoned") or status["liveness"] == "dead"
    raise typer.Exit(int(trouble))


def run_named(store: Store, name: str) -> str:
    """The id that `name` is, or alone begins; `last` is the latest run."""
    if name.isascii() and not store.find(name):
        found = store.recent_runs(1) if name == "last" else store.runs_starting_with(name, 6 * bool(name))
        if len(found) > 1:
            choices = ", ".join(run.id for run in found[:5]) + ", …" * (len(found) > 5)
            raise MurError("E-ARG-001", f"several runs begin with {quoted(name)}", f"choose from: {choices}")
        name = found[0].id if found else name
    return store.run(name).id


def on_run(
    name: str, work: Callable[[Supervisor, str], Awaitable[T]], capsules: Sequence[Path] | None = None
) -> T:
    return supervised(lambda supervisor: work(supervisor, run_named(supervisor.store, name)), capsules)


def _complete_run(incomplete: str) -> list[str]:
    async def ids(supervisor: Supervisor) -> list[str]:
        return [run.id for run in supervisor.store.runs_starting_with(incomplete, _MOST_CHOICES)]

    with suppress(MurError):
        return [*supervised(ids), "last"]
    return []


def _complete_job(ctx: typer.Context, incomplete: str) -> list[str]:
    async def names(supervisor: Supervisor, run_id: str) -> list[str]:
        jobs = supervisor.store.jobs(supervisor.store.run(run_id).key, _MOST_CHOICES * 10)
        # A shell expands what it is offered, and a model may have chosen the name.
        return [job.name if job.name and NAME.fullmatch(job.name) else str(job.job) for job in jobs]

    with suppress(MurError):
        return on_run(ctx.params.get("run_id") or next(iter(ctx.args), "last"), names)
    return []


def complete_capsule() -> list[str]:
    return [name for name in Catalog(Home.from_environment()).capsule_entries() if NAME.fullmatch(name)]


def complete_fleet() -> list[str]:
    return [name for name in Catalog(Home.from_environment()).fleet_entries() if NAME.fullmatch(name)]


_RUN_HELP = "A run's id, a unique start of it, or `last`."
RunId = Annotated[str, typer.Argument(metavar="RUN", help=_RUN_HELP, autocompletion=_complete_run)]
AnyRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN_HELP, autocompletion=_complete_run)]
_JOB_HELP = "One job: its name, or its number from 0."
Job = Annotated[str | None, typer.Option(help=_JOB_HELP, autocompletion=_complete_job)]
