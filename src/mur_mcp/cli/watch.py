"""A live view of every server's runs."""

import time
from contextlib import suppress
from typing import Annotated, Any

import anyio
import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from mur_mcp.cli.common import Json, show, supervised
from mur_mcp.config.units import format_duration
from mur_mcp.runs.replies import wording
from mur_mcp.runs.supervisor import Supervisor
from mur_mcp.session.fence import one_line

Fields = dict[str, Any]

_COLOURS = {"done": "green", "failed": "red", "stopped": "yellow", "abandoned": "red", "blocked": "magenta"}
_MOST_RUNS, _MOST_JOBS = 8, 8
_REFRESH_SECS = 0.5


def run_view(status: Fields) -> RenderableType:
    progress = (
        f"{status['fleet']} round {status.get('round', 1)}"
        if "fleet" in status
        else wording.counts_text(status["counts"])
    )
    facts = [status["liveness"].replace("n/a", ""), progress]
    facts += [f"{_duration(status['seconds_left'])} left"] if "seconds_left" in status else []
    facts += [f"${status['cost_usd']:.2f} spent"] if "cost_usd" in status else []
    facts += [f"${status['usd_left']:.2f} left"] if "usd_left" in status else []
    state = (status["state"], _COLOURS.get(status["state"], "cyan"))
    parts: list[RenderableType] = [
        Text.assemble((status["run_id"], "bold"), "  ", state, "  ", " · ".join(filter(None, facts)))
    ]
    table = Table.grid(padding=(0, 2), expand=True)
    for ratio in (None, None, None, None, 2, 3):
        table.add_column(no_wrap=True, ratio=ratio)
    for job in sorted(status["jobs"][:_MOST_JOBS], key=lambda job: job["job"]):
        last = job.get("question") or job.get("resource_limit") or job["output"].strip().rpartition("\n")[2]
        left = _duration(job["seconds_left"]) if "seconds_left" in job else ""
        cells = (
            f"  {job['job']}",
            job["agent"],
            job["state"],
            left,
            job.get("description", ""),
            one_line(last, 200),
        )
        styles = ("dim", "", _COLOURS.get(job["state"], "cyan"), "dim", "", "dim")
        table.add_row(*map(Text, cells, styles))
    parts.append(table)
    if status["state"] != "done" and (note := status.get("settlement") or status.get("activity")):
        parts.append(Text(f"  {note}", state[1]))
    return Group(*parts)


def _duration(seconds: float) -> str:
    return format_duration(max(0, round(seconds)))


async def _snapshot(supervisor: Supervisor, run_id: str | None) -> list[Fields]:
    recent = (
        []
        if run_id
        else sorted((await supervisor.recent())["runs"], key=lambda run: run["liveness"] == "n/a")
    )
    statuses = []
    for name in [run_id] if run_id else [run["run_id"] for run in recent[:_MOST_RUNS]]:
        status: Fields = {**await supervisor.status(name)}
        run = supervisor.store.run(name)
        if run.live:
            ends = supervisor.store.deadlines(run.key)
            for job in status["jobs"]:
                if job["job"] in ends and not run.fleet:
                    job["seconds_left"] = ends[job["job"]] - time.monotonic()
            if ends and run.fleet:
                status["seconds_left"] = max(ends.values()) - time.monotonic()
            if run.cost_cap is not None:
                status["usd_left"] = max(0, run.cost_cap - (run.cost_usd or 0))
        elif not run_id and status["state"] == "done":
            status["jobs"] = status["jobs"][:3]
        statuses.append(status)
    return statuses


def _screen(statuses: list[Fields]) -> RenderableType:
    return (
        Group(*(part for status in statuses for part in (run_view(status), "")))
        if statuses
        else "no runs yet"
    )


def watch(
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Absent: recent runs.")] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Print one frame, as it does without a terminal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Watch runs live: jobs, liveness, time and money left, last output and cards."""
    console = Console()

    async def look(supervisor: Supervisor) -> None:
        statuses = await _snapshot(supervisor, run_id)
        if as_json:
            return show({"runs": statuses}, True, str)
        if once or not console.is_terminal:
            return console.print(_screen(statuses))
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                heading = Text(f"mur-mcp watch · {time.strftime('%H:%M:%S')} · Ctrl-C leaves\n", "dim")
                live.update(Group(heading, _screen(await _snapshot(supervisor, run_id))), refresh=True)
                await anyio.sleep(_REFRESH_SECS)

    with suppress(KeyboardInterrupt):
        supervised(look)
