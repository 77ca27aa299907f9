"""What the commands share: options, a supervisor, and printing."""

import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
import typer

from mur_mcp.config.home import Home
from mur_mcp.errors import first_error
from mur_mcp.records.text import inert
from mur_mcp.runs.replies.types import Show, Status
from mur_mcp.runs.supervisor import Supervisor, open_supervisor

T = TypeVar("T")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Capsules = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="Another folder of capsules and fleets."),
]
Cwd = Annotated[Path | None, typer.Option(help="The folder to work in. Default: a new, empty one.")]
Deadline = Annotated[str | None, typer.Option(help="A time limit, such as 90s or 1h30m.")]
Stuck = Annotated[str | None, typer.Option(help="Stop an agent after this long without progress, or `off`.")]
Cost = Annotated[float | None, typer.Option("--cost-usd", "--budget-usd", help="A spending cap, in dollars.")]
Shown = Annotated[Show, typer.Option("--show", help="problems: leave out the jobs that passed.")]


def attended() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def supervised(work: Callable[[Supervisor], Awaitable[T]], capsules: Sequence[Path] | None = None) -> T:
    async def run() -> T:
        async with open_supervisor(
            Home.from_environment(), "cli", capsules or (), attended=attended()
        ) as supervisor:
            return await work(supervisor)

    with first_error():
        return anyio.run(run)


def show(fields: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(fields, indent=2, default=str) if as_json else inert(as_text(fields)))


def tell(*lines: str) -> None:
    for line in lines:
        print(inert(line), file=sys.stderr, flush=True)


def exit_as(status: Status) -> typer.Exit:
    trouble = status["state"] in ("failed", "stopped", "abandoned") or status["liveness"] == "dead"
    return typer.Exit(int(trouble))
