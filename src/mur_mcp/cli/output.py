"""Commands that print what a job left: its output, a file, its trace."""

import codecs
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import takewhile
from typing import Annotated, Any, BinaryIO

import anyio
import typer

from mur_mcp.cli.common import AnyRun, Job, Json, RunId, Wait, on_run, show, tell
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted
from mur_mcp.mcp.arguments import number_or_name
from mur_mcp.mcp.job_file import is_binary, open_file, read_file
from mur_mcp.records.logs import KEPT_BYTES, blocks, lines_of, open_record, shown_blocks
from mur_mcp.records.text import on_screen, one_line
from mur_mcp.runs.logs import Log, Query, What, find_logs, queried_page, read_output
from mur_mcp.runs.replies.types import LogFacts, LogPage
from mur_mcp.runs.store import Store
from mur_mcp.runs.supervisor import Supervisor

_LOOK_SECS = 0.1
# So much of what was printed is compared, to tell a log that has grown from one that was replaced.
_COMPARED_BYTES = 1 << 16


def output(
    run_id: RunId,
    job: Job = None,
    what: What = "output",
    attempt: Annotated[int | None, typer.Option(min=1, help="Default: the latest.")] = None,
    file: Annotated[str | None, typer.Option(help="A file that the job made. Redirect a binary one.")] = None,
    offset: Annotated[int | None, typer.Option(min=0, help="The byte to start at.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, help="Only the last lines.")] = None,
    grep: Annotated[str | None, typer.Option(help="Only lines with this text. With no job: of all.")] = None,
    wait: Wait = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: Json = False,
) -> None:
    """Print a job's output, trace, diff or file, or a fleet's channel."""
    if follow and (as_json or file):
        raise MurError("E-ARG-001", "--follow goes with neither --json nor --file", "leave one out")

    async def read(supervisor: Supervisor, run_id: str) -> None:
        store, query = supervisor.store, Query(run_id, number_or_name(job), what, attempt, offset, tail, grep)
        if follow:
            return await _follow(store, query)
        if as_json:
            page = (await read_file(store, query, file))[0] if file else await read_output(store, query, wait)
            return show(page, True, str)
        if file is not None:
            return _print_file(*await open_file(store, query, file), query)
        page = await read_output(store, query, wait)
        if isinstance(log := await find_logs(store, query), Log) and what == "diff":
            _print_file(log.open(), log.facts, query)
        elif isinstance(log, Log) and (offset, tail, grep) == (None, None, None):
            print_log(log)
        else:
            _print_pages(log.page, query)
        return tell(page.get("note"), log.facts.get("settlement"))

    with suppress(KeyboardInterrupt):
        on_run(run_id, read)


def print_log(log: Log) -> None:
    with log.open() as file:
        text = "\n"
        for text in filter(None, shown_blocks(file)):
            print(text, end="")
    if not text.endswith("\n"):
        print()


def _print_pages(read: Callable[[Query], LogPage], query: Query) -> None:
    print((page := read(query))["text"], end="")
    while "next_offset" in page:
        print((page := read(query._replace(offset=page["next_offset"])))["text"], end="")


def _print_file(file: BinaryIO, facts: LogFacts, query: Query) -> None:
    """Byte for byte, unless it is searched or goes to a terminal."""
    with file:
        if not (query.tail or query.grep or sys.stdout.isatty()):
            file.seek(query.offset or 0)
            return shutil.copyfileobj(file, sys.stdout.buffer)
        if "file" in facts and is_binary(file):
            remedy = "redirect the output to a file, without --tail and --grep"
            raise MurError("E-ARG-001", f"{quoted(facts['file'])} is a binary file", remedy)
        return _print_pages(partial(queried_page, file, facts), query)


class _Follower:
    """Prints what a log has gained, though its middle is dropped, or a retry or an agent starts it anew."""

    def __init__(self, position: int, grep: str | None) -> None:
        self._position, self._grep = position, grep
        self._printed, self._dropped, self._size = b"", 0, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_more(self, log: Log) -> None:
        dropped = log.facts.get("dropped_bytes", 0)
        if self._position > KEPT_BYTES and dropped > self._dropped and self._printed:
            self._position = max(KEPT_BYTES, self._position - (dropped - self._dropped))
            self._printed = b""
        self._dropped = dropped
        with log.open() as file:
            file.seek(self._position - len(self._printed))
            if (found := file.read(len(self._printed))) != self._printed:
                # A terminal redraws its last lines, so printing goes on from the first that differs.
                pairs = zip(lines_of(found), lines_of(self._printed), strict=False)
                same = b"".join(now for now, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
                self._position = file.seek(self._position - len(self._printed) + len(same) if same else 0)
                self._printed = same
            # Half a line waits for its end, unless it is a prompt that has stayed as it is.
            settled = not log.growing or (log.size() == self._size and not self._grep)
            self._size = log.size()
            for _, data in blocks(file):
                if data.endswith(b"\n") or settled or self._position + len(data) < self._size:
                    self._print(data)
                else:
                    self._print(data[: data.rfind(b"\n") + 1])
                    break

    def _print(self, data: bytes) -> None:
        self._position += len(data)
        self._printed = (self._printed + data)[-_COMPARED_BYTES:]
        lines = on_screen(self._decoder.decode(data)).splitlines(keepends=True)
        print("".join(line for line in lines if (self._grep or "") in line), end="", flush=True)


async def _follow(store: Store, query: Query) -> None:
    log, position = await Log.find(store, query), query.offset or 0
    tell(log.facts.get("note"))
    if query.tail:
        page = log.page(query)
        print(page["text"], end="", flush=True)
        position = page["total_bytes"]
    follower = _Follower(position, query.grep)
    while True:
        follower.print_more(log)
        if not log.growing:
            return tell(log.facts.get("settlement"))
        await anyio.sleep(_LOOK_SECS)
        log = await Log.find(store, query)


def trace_show(
    run_id: AnyRun = None,
    job: Job = None,
    session: Annotated[str | None, typer.Option(help="A session_id of a trace, in place of RUN.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a job did, event by event."""

    async def read(supervisor: Supervisor, run_id: str) -> list[dict[str, Any]]:
        with (await Log.find(supervisor.store, Query(run_id, number_or_name(job), "trace"))).open() as file:
            return list(_events(file))

    if (run_id is None) == (session is None):
        raise MurError("E-ARG-001", "say whose trace", "pass RUN or --session ID")
    events = _session_events(session or "") if run_id is None else on_run(run_id, read)
    show(events, as_json, lambda events: "\n".join(map(_event_line, events)))


def _events(file: BinaryIO) -> Iterator[dict[str, Any]]:
    return (json.loads(line) for line in file if line.endswith(b"}\n"))


def _session_events(session: str) -> list[dict[str, Any]]:
    """Run folders are named by their time, so the newest are searched first."""
    for run in sorted(Home.from_environment().runs.glob("*"), reverse=True) if session else ():
        for trace in run.glob("*/trace.jsonl"):
            with open_record(trace) as file:
                if events := [event for event in _events(file) if event["session_id"].endswith(session)]:
                    return events
    raise MurError("E-ARG-002", f"no trace has the session {quoted(session)}", "pass a run's id as RUN")


def _event_line(event: dict[str, Any]) -> str:
    hidden = ("event_type", "session_id", "timestamp", "effective_grants", "context_id", "task_id")
    facts = " ".join(
        f"{key}={one_line(str(value), 120)}" for key, value in event.items() if key not in hidden
    )
    moment = datetime.fromtimestamp(event["timestamp"] / 1000).time().isoformat("milliseconds")
    return f"{moment}  {event['event_type']:<15} {facts}"
