"""Reading what a job left: its output, its trace, its diff, and a fleet's channel."""

import io
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast

import anyio

from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import bytes_written, matches, open_record, read_page, read_tail
from mur_mcp.records.text import REPLY_BYTES, fenced, head_within, inert, json_size, one_line, timestamp
from mur_mcp.runs.attempt_files import kept_file
from mur_mcp.runs.replies.types import LogFacts, LogPage
from mur_mcp.runs.store import UNFINISHED, AttemptRecord, JobRecord, RunRecord, Store, job_folder

__all__ = ["AllLogs", "Log", "Query", "What", "open_log", "page_of", "read_output", "read_tail"]

What = Literal["output", "trace", "diff", "channel"]

_PAGE_BYTES = REPLY_BYTES - 1500
# Logs are files that any process may write, so a wait looks at them in turn.
_LOOK_SECS = 0.05
# An offset in a search of all jobs is the job's place times this, plus the byte in its log.
_JOB_STRIDE = 10**9


def page_of(
    file: BinaryIO, facts: LogFacts, offset: int | None, tail: int | None, grep: str | None, *, growing: bool
) -> LogPage:
    total = file.seek(0, os.SEEK_END)
    if offset is not None and offset > total:
        raise MurError("E-ARG-001", f"offset {offset} is past the end", f"the log holds {total} bytes")
    file.seek(offset or 0)
    page = read_page(file, _PAGE_BYTES, tail=tail, grep=grep and _as_shown(grep), growing=growing)
    return cast(LogPage, {**facts, **page, "total_bytes": total})


def _as_shown(grep: str) -> str:
    return inert(grep) or grep


def _latest_file(folder: JobFolder, what: What) -> Path:
    return {"output": folder.result, "trace": folder.trace, "diff": folder.diff}[what]


def _size(path: Path | None) -> int:
    with suppress(OSError):
        return path.stat().st_size if path else 0
    return 0


class Log:
    """One log of a run. `facts` are what any reply that shows it must also say."""

    def __init__(
        self, store: Store, run: RunRecord, job: int | str | None, what: What, attempt: int | None = None
    ) -> None:
        self.facts: LogFacts = {"run_id": run.id}
        self.path: Path | None = None
        self.growing = run.live
        self._content = b""
        if what == "channel":
            indented = ((event, event.text.replace("\n", "\n    ")) for event in store.channel(run.key))
            self._content = "".join(
                f"{timestamp(e.at)} {e.kind} {e.sender}: {text}\n" for e, text in indented
            ).encode()
        elif what == "diff" and run.fleet:
            self.path = JobFolder(run.folder).diff
        else:
            self._choose_job(store, run, job, what, attempt)
        if what == "diff" and not (self.path and os.path.exists(self.path)):
            remedy = "a diff is kept when a job with isolation 'copy' or 'worktree' has ended"
            raise MurError("E-ARG-006", f"run {run.id} has no diff to show", remedy)

    @classmethod
    async def find(
        cls, store: Store, run_id: str, job: int | str | None, what: What, attempt: int | None = None
    ) -> "Log":
        await store.db.catch_up()
        return cls(store, store.run(run_id), job, what, attempt)

    def open(self) -> BinaryIO:
        with suppress(FileNotFoundError):
            if self.path:
                return open_record(self.path)
        return io.BytesIO(self._content)

    def size(self) -> int:
        return _size(self.path) or len(self._content)

    def page(self, offset: int | None, tail: int | None, grep: str | None) -> LogPage:
        with self.open() as file:
            return page_of(file, self.facts, offset, tail, grep, growing=self.growing)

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
        # An attempt's files are moved when the next one begins.
        if os.path.exists(kept_file(folder, attempt.attempt, folder.result)):
            self.path = kept_file(folder, attempt.attempt, self.path)
        elif attempt is job and not job.started and (job.state == "queued" or job.attempt > 1):
            self.path = None
        if what == "output" and self.path:
            written = attempt.output_bytes or bytes_written(self.path)
            if (dropped := written - _size(self.path)) > 0:
                self.facts["dropped_bytes"] = dropped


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
        self._logs = [
            (place, job.label, _latest_file(job_folder(run.folder, job.job), what))
            for place, job in enumerate(jobs)
            if job.started
        ]

    def size(self) -> int:
        return sum(_size(path) for _, _, path in self._logs)

    def page(self, offset: int | None, tail: int | None, grep: str | None) -> LogPage:
        """With `tail`, the last matches of each job."""
        assert grep
        first, byte = divmod(offset or 0, _JOB_STRIDE)
        page: LogPage = {"run_id": self.facts["run_id"], "text": "", "total_bytes": self.size()}
        for place, label, path in self._logs:
            with suppress(OSError), open_record(path) if place >= first else io.BytesIO() as file:
                file.seek(byte if place == first else 0)
                found = matches(file, _as_shown(grep))
                for at, line in deque(found, min(tail, _PAGE_BYTES)) if tail else found:
                    labelled = head_within(f"{label}: {line}".removesuffix("\n"), _PAGE_BYTES // 2)
                    longer = f"{page['text']}{labelled}\n"
                    if page["text"] and max(json_size(longer), len(fenced(longer).encode())) > _PAGE_BYTES:
                        return {**page, "next_offset": place * _JOB_STRIDE + at}
                    page["text"] = longer
        return page


class Query(NamedTuple):
    """Which log to read, and which part of it."""

    run_id: str
    job: int | str | None = None
    what: What = "output"
    attempt: int | None = None
    offset: int | None = None
    tail: int | None = None
    grep: str | None = None


def open_log(store: Store, query: Query) -> Log | AllLogs:
    run = store.run(query.run_id)
    of_jobs = query.what != "channel" and not (query.what == "diff" and run.fleet)
    if query.grep and query.job is None and of_jobs and len(jobs := store.jobs(run.key)) > 1:
        if query.attempt:
            raise MurError("E-ARG-001", "`attempt` is one job's", "pass job too")
        return AllLogs(run, jobs, query.what)
    return Log(store, run, query.job, query.what, query.attempt)


async def read_output(store: Store, machine: Machine, query: Query, wait: float = 0) -> LogPage:
    """Waits until `grep` matches, or else for output past `offset` or past what there is now."""
    await store.db.catch_up()
    log, give_up = open_log(store, query), anyio.current_time() + wait
    seen = log.size() if query.offset is None else query.offset
    searched = None
    while log.growing and (began := anyio.current_time()) < give_up:
        size = await machine.in_thread(log.size)
        if not query.grep and size > seen:
            break
        if query.grep and size != searched:
            searched, page = size, await machine.in_thread(log.page, query.offset, query.tail, query.grep)
            if page["text"]:
                return page
        # A long search is repeated less often.
        now = anyio.current_time()
        await anyio.sleep_until(min(give_up, now + max(_LOOK_SECS, 4 * (now - began))))
        log = open_log(store, query)
    return await machine.in_thread(log.page, query.offset, query.tail, query.grep)
