"""How a person names a run or a job, and completing those names in a shell."""

import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mur_mcp.cli.common import supervised
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.finding import NAME
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted
from mur_mcp.runs.store import Store
from mur_mcp.runs.supervisor import Supervisor

T = TypeVar("T")

_MOST_CHOICES = 30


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


def job_named(text: str | None) -> int | str | None:
    return int(text) if text and re.fullmatch("-?[0-9]{1,9}", text) else text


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
Job = Annotated[
    str | None, typer.Option(help="One job: its name, or its number from 0.", autocompletion=_complete_job)
]
