"""The one reader of what a job left: its output, its trace, its diff, its files, and a fleet's channel."""

import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, cast

import anyio

from mur_mcp.errors import MurError
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import Render, bytes_written, matches, open_record, page_of_lines, read_page
from mur_mcp.records.text import REPLY_BYTES, inert, on_screen, one_line, timestamp, visible
from mur_mcp.runs.replies.types import LogFacts, LogPage
from mur_mcp.runs.store import UNFINISHED, AttemptRecord, JobRecord, RunRecord, Store, job_folder
from mur_mcp.runs.store.records import kept_file
from mur_mcp.workspace.changes import diff_file

What = Literal["output", "trace", "diff", "channel"]

_PAGE_BYTES = REPLY_BYTES - 1500
# Another process may be writing the log, so a wait polls its size.
_LOOK_SECS = 0.05
# An offset in a search of all jobs is the job's place times this, plus the byte in its log.
_JOB_STRIDE = 10**9
_MIDDLE_DROPPED = "no match in what is kept, but the middle of a long log was dropped"


class Query(NamedTuple):
    """Which log to read, and which part of it."""

    run_id: str
    job: int | str | None = None
    what: What = "output"
    attempt: int | None = None
    offset: int | None = None
    tail: int | None = None
    grep: str | None = None


def page_of(file: BinaryIO, facts: LogFacts, *part: Any, growing: bool) -> LogPage:
    return queried_page(file, facts, Query("", None, "output", None, *part), growing)


def queried_page(file: BinaryIO, facts: LogFacts, query: Query, growing: bool = False) -> LogPage:
    offset, total = query.offset or 0, file.seek(0, os.SEEK_END)
    if offset > total:
        raise MurError("E-ARG-001", f"offset {offset} is past the end", f"the log holds {total} bytes")
    file.seek(offset)
    grep = query.grep and (inert(query.grep) or query.grep)
    page = read_page(
        file, _PAGE_BYTES, tail=query.tail, grep=grep, growing=growing, render=renderer(query.what)
    )
    if grep and not page["text"] and "dropped_bytes" in facts:
        facts = {**facts, "note": _MIDDLE_DROPPED}
    return cast(LogPage, {**facts, **page, "total_bytes": total})


def renderer(what: What) -> Render:
    """A job could hide a line of its diff from review behind a carriage return."""
    return visible if what == "diff" else on_screen


def _latest_file(folder: JobFolder, what: What) -> Path:
    return {"output": folder.result, "trace": folder.trace, "diff": folder.diff}[what]


def _size(path: Path | None) -> int:
    with suppress(OSError):
        return path.stat().st_size if path else 0
    return 0


class Log:
    """One log of one attempt, or of a fleet. It finds the file, wherever a rerun moved it, and only reads.

    `facts` are what any reply that shows it must also say. A log that does not exist yet reads as empty.
    """

    def __init__(
        self, store: Store, run: RunRecord, job: int | str | None, what: What, attempt: int | None = None
    ) -> None:
        self.facts: LogFacts = {"run_id": run.id}
        self.path: Path | None = None
        self.growing = run.live
        self._content = b""
        if what == "channel":
            indented = ((event, event.text.replace("\n", "\n    ")) for event in store.channel(run.key))
            lines = (f"{timestamp(e.at)} {e.kind} {e.sender}: {text}\n" for e, text in indented)
            self._content = "".join(lines).encode()
        elif what == "diff" and run.fleet:
            self.path = _diff_in_place(store, run, None, attempt) or JobFolder(run.folder).diff
        else:
            self._choose_job(store, run, job, what, attempt)

    @classmethod
    async def find(cls, store: Store, query: Query) -> "Log":
        await store.catch_up()
        log = cls(store, store.run(query.run_id), query.job, query.what, query.attempt)
        if query.what == "diff" and log.stamp() == "absent":
            remedy = "a job has one once it has ended, if it changed files in its cwd"
            raise MurError("E-ARG-006", f"run {query.run_id} has no diff to show", remedy)
        return log

    def open(self) -> BinaryIO:
        with suppress(FileNotFoundError):
            if self.path:
                return open_record(self.path)
        return io.BytesIO(self._content)

    def size(self) -> int:
        return _size(self.path) or len(self._content)

    def stamp(self) -> str:
        """Changes when the file does."""
        with suppress(OSError):
            if status := self.path and self.path.stat():
                return f"{status.st_ino}.{status.st_size}.{status.st_mtime_ns}"
        return "absent"

    def page(self, query: Query) -> LogPage:
        with self.open() as file:
            return queried_page(file, self.facts, query, self.growing)

    def _choose_job(
        self, store: Store, run: RunRecord, chosen: int | str | None, what: What, number: int | None
    ) -> None:
        if chosen is None and (total := sum(store.counts(run.key).values())) > 1:
            self.facts["note"] = f"this is job 0 of {total}; pass job for another"
        job = store.job(run, chosen or 0)
        attempt, folder = _attempt(store, run, job, number), job_folder(run.folder, job.job)
        self.growing &= attempt is job and job.state in UNFINISHED
        self.facts["job"], self.facts["state"] = job.job, attempt.state
        if job.attempt > 1:
            self.facts["attempt"] = attempt.attempt
        if attempt.stop_reason:
            self.facts["stop_reason"] = attempt.stop_reason
            self.facts["settlement"] = one_line(attempt.settlement or "", 400)
        self.path = _latest_file(folder, what)
        if what == "trace":
            return
        if what == "diff" and (diff := _diff_in_place(store, run, job.job, number)):
            self.path = diff
            return
        # An attempt's files are moved when the next one begins.
        if os.path.exists(kept_file(folder, attempt.attempt, folder.result)):
            self.path = kept_file(folder, attempt.attempt, self.path)
        elif attempt is job and not job.started and (job.state == "queued" or job.attempt > 1):
            self.path = None
        if what == "output" and self.path:
            written = attempt.output_bytes or bytes_written(self.path)
            if (dropped := written - _size(self.path)) > 0:
                self.facts["dropped_bytes"] = dropped


def _diff_in_place(store: Store, run: RunRecord, job: int | None, attempt: int | None) -> Path | None:
    record = store.change_set(run.key, job, attempt)
    return diff_file(record.folder, record.number) if record and record.in_place else None


def _attempt(store: Store, run: RunRecord, job: JobRecord, number: int | None) -> AttemptRecord:
    if number in (None, job.attempt):
        return job
    for attempt in store.earlier_attempts(run.key, job.job):
        if attempt.attempt == number:
            return attempt
    remedy = f"its attempts are 1 to {job.attempt}" if job.attempt > 1 else "it has had only attempt 1"
    raise MurError("E-ARG-002", f"{job.label} has no attempt {number}", remedy)


class AllLogs:
    """One kind of log of every job of a run, to search. Each match starts with its job."""

    def __init__(self, run: RunRecord, jobs: Sequence[JobRecord], what: What) -> None:
        self.facts: LogFacts = {"run_id": run.id}
        self.growing = run.live
        self._logs = [(job, _latest_file(job_folder(run.folder, job.job), what)) for job in jobs]

    def size(self) -> int:
        return sum(_size(path) for job, path in self._logs if job.started)

    def page(self, query: Query) -> LogPage:
        page = page_of_lines(self._matches(query), _PAGE_BYTES)
        if not page["text"] and any(
            job.started and bytes_written(path) > _size(path) for job, path in self._logs
        ):
            self.facts["note"] = _MIDDLE_DROPPED
        return cast(LogPage, {**self.facts, **page, "total_bytes": self.size()})

    def _matches(self, query: Query) -> Iterator[tuple[int, str]]:
        """With `tail`, the last matches of each job."""
        first, byte = divmod(query.offset or 0, _JOB_STRIDE)
        for place, (job, path) in enumerate(self._logs[first:], first):
            with suppress(OSError), open_record(path) if job.started else io.BytesIO() as file:
                file.seek(byte if place == first else 0)
                found = matches(file, inert(query.grep or "") or str(query.grep), render=renderer(query.what))
                for at, line in deque(found, min(query.tail, _PAGE_BYTES)) if query.tail else found:
                    yield place * _JOB_STRIDE + at, f"{job.label}: {line}".removesuffix("\n") + "\n"


async def find_logs(store: Store, query: Query) -> Log | AllLogs:
    """A search that names no job looks in all of them."""
    await store.catch_up()
    run = store.run(query.run_id)
    of_jobs = query.what != "channel" and not (query.what == "diff" and run.fleet)
    if query.grep and query.job is None and of_jobs and len(jobs := store.jobs(run.key)) > 1:
        if query.attempt:
            raise MurError("E-ARG-001", "`attempt` is one job's", "pass job too")
        return AllLogs(run, jobs, query.what)
    return await Log.find(store, query)


async def read_output(store: Store, query: Query, wait: float = 0) -> LogPage:
    """Waits until `grep` matches, or else for output past `offset` or past what there is now."""
    log, give_up = await find_logs(store, query), anyio.current_time() + wait
    seen, searched = log.size() if query.offset is None else query.offset, None
    while log.growing and (began := anyio.current_time()) < give_up:
        size = await anyio.to_thread.run_sync(log.size)
        if not query.grep and size > seen:
            break
        if query.grep and size != searched:
            searched, page = size, await anyio.to_thread.run_sync(log.page, query)
            if page["text"]:
                return page
        # A long search is repeated less often.
        now = anyio.current_time()
        await anyio.sleep_until(min(give_up, now + max(_LOOK_SECS, 4 * (now - began))))
        log = await find_logs(store, query)
    return await anyio.to_thread.run_sync(log.page, query)
