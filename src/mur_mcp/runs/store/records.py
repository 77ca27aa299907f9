"""Runs, jobs and their owners, as the store holds them. Times are seconds of wall time."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import TypeAdapter

from mur_mcp.job.seam import Question, StopReason
from mur_mcp.process.kernel import process_identity
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import dropped_count_file
from mur_mcp.runs.request import JobRequest, Via
from mur_mcp.workspace.changes import State
from mur_mcp.workspace.kept import KeptChanges
from mur_mcp.workspace.workspace import WorkspaceMachine

Liveness = Literal["alive", "stalled", "dead", "n/a"]
Standstill = Literal["blocked", "serving"]

# As the state of a change set: ask its own record, since an apply or an undo may have been cut short.
UNKNOWN = "unknown"
UNFINISHED = ("queued", "running", "blocked")


@cache
def question_codec() -> TypeAdapter[Question]:
    return TypeAdapter(Question)


def job_folder(run_folder: Path, job: int | None) -> JobFolder:
    """With no job, a fleet's own."""
    return JobFolder(run_folder if job is None else run_folder / (str(job) if job >= 0 else f"check{job}"))


def kept_file(folder: JobFolder, attempt: int, latest: Path) -> Path:
    """Where the output or the diff of an earlier attempt is kept. The trace holds all attempts."""
    return folder.root / "attempts" / str(attempt) / latest.name


def keep_attempt(folder: JobFolder, attempt: int) -> None:
    """Moves its files out of the next attempt's way. Safe to repeat."""
    if not kept_file(folder, attempt, folder.result).exists():
        kept_file(folder, attempt, folder.result).parent.mkdir(parents=True, exist_ok=True)
        for file in (dropped_count_file(folder.result), folder.diff, folder.result):
            with suppress(FileNotFoundError):
                file.rename(kept_file(folder, attempt, file))
        # The next attempt goes on with the conversation.
        with suppress(FileNotFoundError):
            conversation = folder.result.with_name("conversation.jsonl")
            shutil.copyfile(conversation, kept_file(folder, attempt, conversation))


def shared_tmp(run_folder: Path) -> Path:
    """Takes what a run's jobs write to /tmp, unless they are isolated."""
    return run_folder / "tmp-layer"


@dataclass(frozen=True)
class Owner:
    """The process that drives a run."""

    id: str
    pid: int
    identity: str
    socket: str
    beat_wall: float
    # Monotonic time is shared by the processes of one boot and skips a laptop's sleep, so waking is no stall.
    beat_monotonic: float
    stale_after: float
    # A command must carry it. A job may be able to reach the socket, but it cannot read the store.
    token: str

    def liveness(self) -> Liveness:
        if process_identity(self.pid) != self.identity:
            return "dead"
        return "stalled" if time.monotonic() - self.beat_monotonic > self.stale_after else "alive"

    @property
    def silent_for(self) -> float:
        return time.time() - self.beat_wall


@dataclass(frozen=True)
class RunRecord:
    """One run."""

    key: int
    id: str
    folder: Path
    # Counts take-overs. An owner's writes are dropped once somebody else has resumed the run.
    attempt: int
    state: str
    standstill: Standstill | None
    started_at: float
    ended_at: float | None
    fleet: str | None
    max_concurrency: int
    cost_usd: float | None
    cost_cap: float | None
    # How often its jobs have needed the caller, with a question or a wrong port.
    asked: int
    stop_reason: str | None
    settlement: str | None
    round: int | None
    activity: str | None
    result: str | None
    branch: str | None
    diffstat: str | None
    warnings: list[str]
    digest: str
    owner: Owner

    def liveness(self) -> Liveness:
        return self.owner.liveness() if self.state == "running" else "n/a"

    @property
    def live(self) -> bool:
        return self.liveness() in ("alive", "stalled")

    def last_sign_of_life(self, job: int) -> float:
        """Of a job whose server has died: its last heartbeat, or its last output."""
        with suppress(OSError):
            return max(self.owner.beat_wall, job_folder(self.folder, job).result.stat().st_mtime)
        return self.owner.beat_wall


class ErrorLine(TypedDict):
    """A line of a log that reports an error, and the byte at which it starts."""

    offset: int
    line: str


class Facts(TypedDict, total=False):
    """What an attempt noted (see job.seam.Noted), and what its end showed."""

    cpu_seconds: float
    peak_memory_bytes: int
    killed_leftovers: int
    denied_hosts: list[str]
    tmp_writes: str
    url: str
    activity: str
    refused_calls: list[str]
    note: str
    first_errors: list[ErrorLine]
    flaky: bool
    ignored: str
    tmp_files: dict[str, str]
    wrong_port: str
    secret_input: bool


@dataclass(frozen=True)
class AttemptRecord:
    """One try at a job. They count from 1."""

    job: int
    attempt: int
    state: str
    asked_by: Via | None
    auto_approve: bool | None
    started_at: float | None
    ready_at: float | None
    ended_at: float | None
    exit_code: int | None
    stop_reason: StopReason | None
    settlement: str | None
    output_bytes: int | None
    # Of the job, up to and including this attempt.
    cost_usd: float
    iterations: int
    facts: Facts


@dataclass(frozen=True)
class JobRecord(AttemptRecord):
    """A job, with its latest attempt. Negative numbers are a fleet's checks."""

    after: tuple[str, ...]
    # Of a service: each port that it listened on, with the host's port that led there.
    ports: tuple[tuple[int, int], ...]
    # The key of its private loopback.
    loopback: str | None
    # Whether it is a service that is ready, and not on its way out.
    serving: bool
    # Whether that attempt has begun.
    started: bool
    agent: str
    task: str
    cwd: str | None
    name: str | None
    ready: str | None
    terminal: bool | None
    resource_limit: str | None
    error: str | None
    error_code: str | None
    advice: str | None
    asking: Question | None
    question_id: str | None
    branch: str | None
    diffstat: str | None
    # When it last changed state, in nanoseconds.
    changed: int

    @property
    def request(self) -> JobRequest:
        return JobRequest(
            self.agent, self.task, self.cwd, self.name, self.after, self.ready, bool(self.terminal)
        )

    @property
    def question(self) -> str | None:
        return self.asking.text if self.asking else None

    @property
    def question_kind(self) -> str | None:
        return self.asking.kind if self.asking else None

    @property
    def label(self) -> str:
        return f"job {self.job} ({self.name})" if self.name else f"job {self.job}"

    @property
    def was_lost(self) -> bool:
        """Whether it failed only because its node or its fork server did."""
        return self.error_code in ("E-RAY-001", "E-RUN-014")


@dataclass(frozen=True)
class ChangeRecord:
    """The change set of one attempt, which jobs that ran side by side may share. A fleet's has no job.

    Its files are the workspace's to keep. The last six fields are those of its `Changes`.
    """

    id: int
    run_id: str
    job: int | None
    attempt: int
    folder: Path
    number: int
    project: Path
    in_place: bool
    opened_at: float
    closed_at: float | None
    # Absent while it is open, and if there is nothing to apply or undo.
    state: State | Literal["discarded"] | None
    branch: str | None = None
    diffstat: str | None = None
    count: int = 0
    paths: Sequence[str] = ()
    notes: Sequence[str] = ()
    runs_later: Sequence[str] = ()

    @property
    def open(self) -> bool:
        """Whether it has yet to be saved."""
        return self.closed_at is None

    def kept(self, machine: WorkspaceMachine) -> KeptChanges:
        return KeptChanges(machine, self.folder, self.number)


@dataclass(frozen=True)
class ChannelEvent:
    """One line of a fleet's channel."""

    at: float
    kind: str
    sender: str
    text: str
