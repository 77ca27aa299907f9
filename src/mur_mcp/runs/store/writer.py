"""Every change to a run's rows."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

from mur_mcp.job.seam import Settlement, Stop
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store.codecs import STARTED, request_text, storable, worktree_codec
from mur_mcp.runs.store.database import Database
from mur_mcp.runs.store.records import UNFINISHED, AttemptRecord, Facts, Owner, RunRecord
from mur_mcp.workspace import Changes, Worktree

_STILL_OURS = "EXISTS (SELECT 1 FROM runs WHERE key = ? AND attempt = ?)"
_AMONG = "IN (SELECT value FROM json_each(?))"
_NO_QUESTION = {"question": None, "question_kind": None, "question_id": None}
_ATTEMPT = ", ".join(field.name for field in fields(AttemptRecord))
_OF_ONE_ATTEMPT = (
    "asked_by auto_approve started_at ready_at ended_at ends_monotonic exit_code stop_reason settlement "
    "resource_limit error advice output_bytes facts likeness"
)
_CHANNEL_CHARS = 4000
# The second is version 1's.
_WORKSPACE_TABLES = ("workspaces", "worktrees")


def _assignments(values: dict[str, object]) -> tuple[str, list[object]]:
    stored = [storable(value) if isinstance(value, str) else value for value in values.values()]
    return " = ?, ".join(values) + " = ?", stored


@dataclass(frozen=True)
class RunWriter:
    """Writes for one owner of one run. They are dropped once somebody else has taken the run over."""

    db: Database
    key: int
    attempt: int

    @classmethod
    def of(cls, db: Database, run: RunRecord) -> "RunWriter":
        return cls(db, run.key, run.attempt)

    def set_run(self, **values: object) -> None:
        columns, parameters = _assignments(values)
        sql = f"UPDATE runs SET {columns} WHERE key = ? AND attempt = ?"
        self.db.post(sql, [*parameters, self.key, self.attempt])

    def set_request(self, request: RunRequest, jobs: Sequence[JobRequest]) -> None:
        self.set_run(request=request_text(request, jobs))

    def set_job(self, number: int, **values: object) -> None:
        self._set_jobs("job = ?", [number], values)

    def add_job(self, number: int, job: JobRequest) -> None:
        self._post(
            "INSERT OR REPLACE INTO jobs (run, job, agent, task, name, after, changed) "
            "SELECT ?, ?, ?, ?, ?, ?, ? WHERE",
            *(self.key, number, job.agent, job.task, job.name, json.dumps(job.after), time.time_ns()),
        )

    def requeue(self, numbers: Sequence[int]) -> None:
        """An attempt that had begun is kept, and the job's row goes on to the next."""
        chosen, cleared = json.dumps(numbers), ", ".join(f"{name} = NULL" for name in _OF_ONE_ATTEMPT.split())
        self._post(
            f"INSERT OR REPLACE INTO earlier_attempts (run, {_ATTEMPT}) "
            f"SELECT run, {_ATTEMPT} FROM jobs WHERE run = ? AND job {_AMONG} AND {STARTED} AND",
            *(self.key, chosen),
        )
        self._post(
            f"UPDATE jobs SET attempt = attempt + {STARTED}, state = 'queued', changed = ?, {cleared} "
            f"WHERE run = ? AND job {_AMONG} AND",
            *(time.time_ns(), self.key, chosen),
        )

    def start_job(self, number: int, request: RunRequest, seconds: float | None) -> None:
        self.set_job(
            number,
            state="running",
            asked_by=request.via,
            auto_approve=request.yes,
            started_at=time.time(),
            ends_monotonic=seconds and time.monotonic() + seconds,
        )

    def note(self, number: int, facts: Facts) -> None:
        self.set_job(number, facts=json.dumps(facts))

    def block_job(self, number: int, kind: str, text: str, question_id: str) -> None:
        self.set_job(number, state="blocked", question=text, question_kind=kind, question_id=question_id)
        self.db.post("UPDATE runs SET asked = asked + 1 WHERE key = ?", [self.key])

    def unblock_job(self, number: int) -> None:
        self._set_jobs("job = ? AND state = 'blocked'", [number], {"state": "running", **_NO_QUESTION})

    def settle_job(self, number: int, ending: Settlement, facts: Facts, likeness: str | None) -> None:
        self.set_job(
            number,
            state=ending.state,
            ended_at=time.time(),
            exit_code=ending.exit_code,
            stop_reason=ending.stop and ending.stop.reason,
            settlement=ending.card,
            resource_limit=ending.resource_limit,
            error=ending.error,
            advice=ending.advice,
            output_bytes=ending.output_bytes,
            iterations=ending.iterations,
            facts=json.dumps(facts) if facts else None,
            likeness=likeness,
            **_NO_QUESTION,
        )

    def stop_jobs(self, stop: Stop, numbers: Sequence[int] | None = None, at: float | None = None) -> None:
        """Settles unfinished jobs, by default all, that have no session to do it."""
        chosen = () if numbers is None else (json.dumps(numbers),)
        # The plus keeps SQLite from walking every queued job to find a few.
        which = f"+state IN (?, ?, ?) AND job {_AMONG}" if chosen else "state IN (?, ?, ?)"
        self._post(
            "UPDATE jobs SET state = 'stopped', changed = ?, stop_reason = ?, "
            "settlement = replace(?, '(-1 ', '(' || iterations || ' '), ended_at = max(started_at, ?), "
            f"likeness = CASE WHEN {STARTED} THEN NULL ELSE ? END, "
            "question = NULL, question_kind = NULL, question_id = NULL "
            f"WHERE run = ? AND {which} AND",
            *(time.time_ns(), stop.reason, stop.card(-1), at or time.time(), stop.reason),
            *(self.key, *UNFINISHED, *chosen),
        )

    def spend(self, number: int, usd: float) -> None:
        self.db.post(
            "UPDATE jobs SET cost_usd = cost_usd + ? WHERE run = ? AND job = ?", [usd, self.key, number]
        )
        self.db.post("UPDATE runs SET cost_usd = coalesce(cost_usd, 0) + ? WHERE key = ?", [usd, self.key])

    def say(self, kind: str, sender: str, text: str) -> None:
        if len(text) > _CHANNEL_CHARS:
            text = f"{text[:1000]}\n[…]\n{text[1000 - _CHANNEL_CHARS :]}"
        sql = "INSERT INTO channel (run, at, kind, sender, text) SELECT ?, ?, ?, ?, ? WHERE"
        self._post(sql, self.key, time.time(), kind, sender, text)

    def workspace_opened(self, number: int | None, worktree: Worktree) -> None:
        owner, record = str(worktree.owner), worktree_codec().dump_json(worktree).decode()
        for table in _WORKSPACE_TABLES:
            self._post(f"DELETE FROM {table} WHERE run = ? AND job IS ? AND", self.key, number)
        self._post(
            "INSERT OR REPLACE INTO workspaces SELECT ?, ?, ?, 1, ? WHERE", self.key, owner, number, record
        )

    def workspace_saved(self, number: int | None, changes: Changes) -> None:
        """`number` is None for a fleet's workspace, whose changes are all its jobs'."""
        if number is None:
            self._set_jobs("1", [], {"branch": changes.branch, "diffstat": changes.diffstat})
            self.set_run(branch=changes.branch, diffstat=changes.diffstat)
        else:
            self.set_job(number, branch=changes.branch, diffstat=changes.diffstat)
        for table in _WORKSPACE_TABLES:
            self._post(f"UPDATE {table} SET open = 0 WHERE run = ? AND job IS ? AND", self.key, number)

    def settle_run(self, ending: Settlement | None) -> None:
        """Without `ending`, the run ends as its jobs did."""

        def apply(connection: sqlite3.Connection) -> None:
            outcome: tuple[str, str | None, str]
            if ending:
                outcome = (ending.state, ending.stop.reason if ending.stop else None, ending.card)
            else:
                outcome = _outcome_of_jobs(connection, self.key)
            connection.execute(
                "UPDATE runs SET state = ?, stop_reason = ?, settlement = ?, ended_at = ?, activity = NULL, "
                "standstill = NULL WHERE key = ? AND attempt = ?",
                [*map(storable, outcome), time.time(), self.key, self.attempt],
            )

        self.db.post_function(apply)

    def _set_jobs(self, condition: str, parameters: Sequence[object], values: dict[str, object]) -> None:
        columns, assigned = _assignments(
            values | {"changed": time.time_ns()} if "state" in values else values
        )
        sql = f"UPDATE jobs SET {columns} WHERE run = ? AND {condition} AND {_STILL_OURS}"
        self.db.post(sql, [*assigned, self.key, *parameters, self.key, self.attempt])

    def _post(self, sql: str, *parameters: object) -> None:
        """`sql` ends where its last condition goes."""
        self.db.post(f"{sql} {_STILL_OURS}", [*map(storable, parameters), self.key, self.attempt])


def _outcome_of_jobs(connection: sqlite3.Connection, key: int) -> tuple[str, str | None, str]:
    counts = dict(connection.execute("SELECT state, count(*) FROM jobs WHERE run = ? GROUP BY state", [key]))
    total = sum(counts.values())
    first = "SELECT job, stop_reason, settlement FROM jobs WHERE run = ? AND state = ? ORDER BY"
    stopped = None
    if "stopped" in counts:
        # A job that was skipped is not what went wrong.
        sql = f"{first} stop_reason = 'skipped', job LIMIT 1"
        stopped = connection.execute(sql, [key, "stopped"]).fetchone()
    if "failed" in counts:
        job, _, card = connection.execute(f"{first} job LIMIT 1", [key, "failed"]).fetchone()
        summary = f"✗ failed: {counts['failed']} of {total} jobs · read the first, job {job}"
        return "failed", stopped and stopped[1], card if total == 1 else summary
    if stopped:
        return "stopped", stopped[1], stopped[2]
    return "done", None, "✓ done" if total == 1 else f"✓ done: all {total} jobs"


_SAVE_OWNER = "INSERT OR REPLACE INTO servers VALUES (?, ?, ?, ?, ?, ?, ?)"
# One statement: with one for each job, the writing thread would queue for the GIL 10,000 times.
_INSERT_JOBS = (
    f"INSERT INTO jobs (run, job, {', '.join(JobRequest._fields)}) SELECT ?, key, "
    + ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(JobRequest._fields)))
    + " FROM json_each(?)"
)


@dataclass(frozen=True)
class NewRun:
    """A run that is about to be recorded."""

    id: str
    folder: str
    request: RunRequest
    jobs: Sequence[JobRequest]
    warnings: Sequence[str]
    billable: bool


async def insert_run(db: Database, run: NewRun, owner: Owner) -> int | None:
    """Returns its key, or None if the id is taken."""
    values: dict[str, object] = {
        "id": run.id,
        "folder": run.folder,
        "server": owner.id,
        "started_at": time.time(),
        "fleet": run.request.fleet,
        "max_concurrency": run.request.max_concurrency,
        "cost_usd": 0 if run.billable else None,
        "warnings": json.dumps(run.warnings),
        "digest": run.request.digest(run.jobs),
        "request": request_text(run.request, run.jobs),
    }
    sql = f"INSERT OR IGNORE INTO runs ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
    jobs = json.dumps([job[:3] if job.is_plain else job for job in run.jobs])

    def insert(connection: sqlite3.Connection) -> int | None:
        connection.execute(_SAVE_OWNER, astuple(owner))
        cursor = connection.execute(sql, list(values.values()))
        if not cursor.rowcount:
            return None
        connection.execute(_INSERT_JOBS, (cursor.lastrowid, jobs))
        return cursor.lastrowid

    return await db.write(insert)


async def claim_run(db: Database, run: RunRecord, owner: Owner) -> bool:
    """Makes the run `owner`'s, unless somebody else has just claimed it."""
    sql = (
        "UPDATE runs SET server = ?, attempt = attempt + 1, state = 'running', ended_at = NULL, "
        "stop_reason = NULL, settlement = NULL, standstill = NULL WHERE key = ? AND attempt = ?"
    )

    def claim(connection: sqlite3.Connection) -> bool:
        connection.execute(_SAVE_OWNER, astuple(owner))
        return bool(connection.execute(sql, (owner.id, run.key, run.attempt)).rowcount)

    return await db.write(claim)


async def forget_run(db: Database, run: RunRecord) -> bool:
    """False if it has been resumed meanwhile."""
    sql = "DELETE FROM runs WHERE key = ? AND attempt = ?"
    return await db.write(lambda connection: connection.execute(sql, (run.key, run.attempt)).rowcount > 0)


def save_heartbeat(db: Database, owner: Owner) -> None:
    db.post(_SAVE_OWNER, astuple(owner))


def forget_owner_without_runs(db: Database, owner: Owner) -> None:
    db.post(
        "DELETE FROM servers WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM runs WHERE server = ?1)", [owner.id]
    )
