"""A live view of every server's runs."""

import os
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import anyio
import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from mur_mcp.cli.common import AnyRun, Json, run_named, show, supervised
from mur_mcp.config.units import format_duration
from mur_mcp.records.text import one_line
from mur_mcp.runs.replies import wording
from mur_mcp.runs.supervisor import Supervisor

Fields = dict[str, Any]

_COLOURS = {"done": "green", "failed": "red", "stopped": "yellow", "abandoned": "red", "blocked": "magenta"}
_MOST_RUNS, _MOST_JOBS, _MOST_JOBS_ALONE = 8, 8, 40
_REFRESH_SECS = 0.5


def run_view(status: Fields, most_jobs: int = _MOST_JOBS) -> RenderableType:
    progress = wording.counts_text(status["counts"])
    if "fleet" in status:
        progress = f"{status['fleet']} round {status.get('round', 1)}"
    facts = [status["liveness"].replace("n/a", ""), progress]
    facts += [f"{format_duration(status['seconds_left'])} left"] if "seconds_left" in status else []
    facts += [f"${status['cost_usd']:.2f} spent"] if "cost_usd" in status else []
    facts += [f"${status['usd_left']:.2f} left"] if "usd_left" in status else []
    state = (status["state"], _COLOURS.get(status["state"], "cyan"))
    heading = Text.assemble((status["run_id"], "bold"), "  ", state, "  ", " · ".join(filter(None, facts)))
    table = Table.grid(padding=(0, 2), expand=True)
    for ratio in (None, None, None, None, 2, 3):
        table.add_column(no_wrap=True, ratio=ratio)
    for job in sorted(status["jobs"][:most_jobs], key=lambda job: job["job"]):
        styles = ("dim", "", _COLOURS.get(job["state"], "cyan"), "dim", "", "dim")
        table.add_row(*map(Text, _cells(job), styles))
    note = status["state"] != "done" and (status.get("settlement") or status.get("activity"))
    return Group(heading, table, *([Text(f"  {note}", state[1])] if note else []))


def _cells(job: Fields) -> tuple[str, ...]:
    seconds = job.get("seconds")
    times = (
        [] if seconds is None else [f"{seconds:.1f}s" if seconds < 60 else format_duration(round(seconds))]
    )
    times += [f"{format_duration(job['seconds_left'])} left"] if "seconds_left" in job else []
    order = [f"after {one_line(', '.join(job['after']), 60)}:"] if job.get("after") else []
    last = job.get("question") or job.get("resource_limit") or job["output"].strip().rpartition("\n")[2]
    return (
        f"  {job['job']}",
        job.get("name") or job["agent"],
        "ready" if job.get("ready") else "skipped" if job.get("stop_reason") == "skipped" else job["state"],
        " · ".join(times),
        " ".join([*order, job.get("description", "")]),
        one_line(last, 200),
    )


async def _snapshot(supervisor: Supervisor, run_id: str | None) -> list[Fields]:
    if run_id:
        return [{**await supervisor.status(run_id)}]
    recent = sorted((await supervisor.recent())["runs"], key=lambda run: run["liveness"] == "n/a")
    statuses = [await supervisor.status(run["run_id"]) for run in recent[:_MOST_RUNS]]
    return [{**each, "jobs": each["jobs"][: 3 if each["state"] == "done" else None]} for each in statuses]


def _screen(statuses: list[Fields]) -> RenderableType:
    most_jobs = _MOST_JOBS if statuses[1:] else _MOST_JOBS_ALONE
    parts = [part for status in statuses for part in (run_view(status, most_jobs), "")]
    return Group(*parts) if parts else "no runs yet"


@contextmanager
def _single_keys() -> Iterator[int | None]:
    """The terminal's descriptor, from which keys can be read without Enter."""
    if not sys.stdin.isatty():
        yield None
        return
    before = termios.tcgetattr(keyboard := sys.stdin.fileno())
    tty.setcbreak(keyboard)
    try:
        yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


def watch(
    run_id: AnyRun = None,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as into a pipe.")] = False,
    as_json: Json = False,
) -> None:
    """Watch runs live: jobs, their order and time, money left, last output and cards."""
    console = Console()

    async def look(supervisor: Supervisor) -> None:
        chosen = run_id and run_named(supervisor.store, run_id)
        statuses = await _snapshot(supervisor, chosen)
        if as_json:
            return show({"runs": statuses}, True, str)
        if once or not console.is_terminal:
            return console.print(_screen(statuses))
        with Live(console=console, screen=True, auto_refresh=False) as live, _single_keys() as keyboard:
            key = b""
            while b"q" not in key.lower():
                heading = Text(f"mur-mcp watch · {time.strftime('%H:%M:%S')} · q leaves\n", "dim")
                live.update(Group(heading, _screen(await _snapshot(supervisor, chosen))), refresh=True)
                with anyio.move_on_after(_REFRESH_SECS):
                    await (anyio.sleep_forever() if keyboard is None else anyio.wait_readable(keyboard))
                    key = os.read(keyboard or 0, 64) or b"q"
        return None

    with suppress(KeyboardInterrupt):
        supervised(look)
