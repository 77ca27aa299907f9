"""Runs and jobs as the store holds them, and the reads that any process makes."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.runs.ownership.liveness import Liveness, Owner
from mur_mcp.runs.request import RunRequest
from mur_mcp.runs.store.database import Database
from mur_mcp.session.records.folder import JobFolder
from mur_mcp.session.settlement import StopReason

UNFINISHED = ("queued", "running", "blocked")


@dataclass(frozen=True)
class RunRecord:
    key: int
    id: str
    folder: Path
    # Counts resumes. An owner's writes are dropped once somebody else has resumed the run.
    attempt: int
    state: str
    started_at: float
    ended_at: float | None
    fleet: str | None
    max_concurrency: int
    cost_usd: float | None
    cost_cap: float | None
    # How many questions its jobs have asked.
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


@dataclass(frozen=True)
class JobRecord:
    job: int
    agent: str
    state: str
    exit_code: int | None
    stop_reason: StopReason | None
    settlement: str | None
    resource_limit: str | None
    error: str | None
    advice: str | None
    question: str | None
    question_kind: str | None
    question_id: str | None
    output_bytes: int | None
    cost_usd: float
    iterations: int
    branch: str | None
    diffstat: str | None
    cwd: str | None
    task: str


@dataclass(frozen=True)
class ChannelEvent:
    at: float
    kind: str
    sender: str
    text: str


def job_folder(run_folder: Path, job: int) -> JobFolder:
    return JobFolder(run_folder / (str(job) if job >= 0 else f"check{job}"))


_RUN_FIELDS = [field.name for field in fields(RunRecord)][:-1]
_RUNS = (
    f"SELECT {', '.join(f'runs.{name}' for name in _RUN_FIELDS)}, servers.* "
    "FROM runs JOIN servers ON servers.id = runs.server"
)
_JOBS = f"SELECT {', '.join(field.name for field in fields(JobRecord))} FROM jobs WHERE run = ?"


class Store:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.db = Database(home)

    def runs(self, clause: str, *parameters: object) -> list[RunRecord]:
        return [self._run(row) for row in self.db.rows(f"{_RUNS} {clause}", *parameters)]

    def find(self, run_id: str) -> RunRecord | None:
        return next(iter(self.runs("WHERE runs.id = ?", run_id)), None)

    def run(self, run_id: str) -> RunRecord:
        if found := run_id.isascii() and self.find(run_id):
            return found
        recent = [row[0] for row in self.db.rows("SELECT id FROM runs ORDER BY key DESC LIMIT 200")]
        remedy = f"{nearest(run_id, recent)} (status without a run_id lists recent runs)"
        raise MurError("E-ARG-002", f"no run recorded with id {quoted(run_id)}", remedy)

    def request(self, run: RunRecord) -> RunRequest:
        return RunRequest.model_validate_json(
            self.db.rows("SELECT request FROM runs WHERE key = ?", run.key)[0][0]
        )

    def checkpoint(self, run: RunRecord) -> str | None:
        checkpoint: str | None = self.db.rows("SELECT checkpoint FROM runs WHERE key = ?", run.key)[0][0]
        return checkpoint

    def counts(self, key: int) -> dict[str, int]:
        rows = self.db.rows("SELECT state, count(*) FROM jobs WHERE run = ? AND job >= 0 GROUP BY state", key)
        return dict(map(tuple, rows))

    def deadlines(self, key: int) -> dict[int, float]:
        """When each job under way must end, in monotonic time."""
        sql = "SELECT job, ends_monotonic FROM jobs WHERE run = ? AND state IN ('running', 'blocked')"
        return {job: end for job, end in self.db.rows(sql, key) if end is not None}

    def jobs(self, key: int, clause: str = "ORDER BY job", *parameters: object) -> list[JobRecord]:
        return [JobRecord(*row) for row in self.db.rows(f"{_JOBS} {clause}", key, *parameters)]

    def jobs_in(self, key: int, states: Sequence[str]) -> list[JobRecord]:
        return self.jobs(
            key, "AND state IN (SELECT value FROM json_each(?)) ORDER BY job", json.dumps(states)
        )

    def interrupted(self, key: int, also: Sequence[str] = ()) -> list[JobRecord]:
        """Jobs that were stopped, or lost with their node or fork server, or are in a state in `also`."""
        lost = "substr(error, 7, 9) IN ('E-RAY-001', 'E-RUN-014')"
        clause = f"AND (state IN (SELECT value FROM json_each(?)) OR {lost}) ORDER BY job"
        return self.jobs(key, clause, json.dumps(["stopped", *also]))

    def job(self, run: RunRecord, number: int) -> JobRecord:
        if found := abs(number) < 2**31 and self.jobs(run.key, "AND job = ?", number):
            return found[0]
        total = sum(self.counts(run.key).values())
        remedy = f"its jobs are 0 to {total - 1}" if total else "it has no jobs yet"
        raise MurError("E-ARG-002", f"run {run.id} has no job {quoted(number)}", remedy)

    def channel(self, key: int, last: int = -1) -> list[ChannelEvent]:
        rows = self.db.rows(
            "SELECT at, kind, sender, text FROM channel WHERE run = ? ORDER BY seq DESC LIMIT ?", key, last
        )
        return [ChannelEvent(*row) for row in reversed(rows)]

    def _run(self, row: sqlite3.Row) -> RunRecord:
        values = dict(zip(_RUN_FIELDS, row, strict=False))
        values.update(folder=self.home.runs / values["folder"], warnings=json.loads(values["warnings"]))
        return RunRecord(**values, owner=Owner(*row[len(_RUN_FIELDS) :]))
