"""Every change to a run's rows."""

import json
import sqlite3
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache

from pydantic import TypeAdapter

from mur_mcp.runs.ownership.liveness import Owner
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store.database import Database, stamp, storable
from mur_mcp.runs.store.reader import RunRecord
from mur_mcp.session.settlement import Settlement, Stop
from mur_mcp.session.workspace.worktree import Changes, Worktree

_STILL_OURS = "EXISTS (SELECT 1 FROM runs WHERE key = ? AND attempt = ?)"
_NO_QUESTION = {"question": None, "question_kind": None, "question_id": None}
_NO_ENDING = dict.fromkeys(("exit_code", "stop_reason", "settlement", "resource_limit", "error", "advice"))
_CHANNEL_CHARS = 4000


@cache
def worktree_codec() -> TypeAdapter[Worktree]:
    return TypeAdapter(Worktree)


def save_owner(connection: sqlite3.Connection, owner: Owner) -> None:
    connection.execute("INSERT OR REPLACE INTO servers VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(owner))


def _assignments(values: dict[str, object]) -> tuple[str, list[object]]:
    return ", ".join(f"{column} = ?" for column in values), [storable(value) for value in values.values()]


@dataclass(frozen=True)
class NewRun:
    id: str
    folder: str
    request: RunRequest
    jobs: Sequence[JobRequest]
    digest: str
    warnings: Sequence[str]
    billable: bool

    def insert(self, connection: sqlite3.Connection, owner: Owner) -> int | None:
        """Returns its key, or None if the id is taken."""
        save_owner(connection, owner)
        values: dict[str, object] = {
            "id": self.id,
            "folder": self.folder,
            "server": owner.id,
            "started_at": time.time(),
            "fleet": self.request.fleet,
            "max_concurrency": self.request.max_concurrency,
            "cost_usd": 0 if self.billable else None,
            "warnings": json.dumps(self.warnings),
            "digest": self.digest,
            "request": self.request.model_dump_json(),
        }
        sql = f"INSERT OR IGNORE INTO runs ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        cursor = connection.execute(sql, list(values.values()))
        if not cursor.rowcount:
            return None
        # One statement: with one for each job, this thread would queue for the GIL 10,000 times.
        connection.execute(
            "INSERT INTO jobs (run, job, agent, task, cwd) SELECT ?, key, json_extract(value, '$[0]'), "
            "json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)",
            (cursor.lastrowid, json.dumps(self.jobs)),
        )
        return cursor.lastrowid


@dataclass(frozen=True)
class Ledger:
    db: Database
    key: int
    attempt: int

    @classmethod
    def of(cls, db: Database, run: RunRecord) -> "Ledger":
        return cls(db, run.key, run.attempt)

    async def claim(self, owner: Owner, request: RunRequest, warnings: Sequence[str]) -> "Ledger | None":
        """Makes the run ours, unless somebody else has just done so."""

        def apply(connection: sqlite3.Connection) -> bool:
            save_owner(connection, owner)
            cursor = connection.execute(
                "UPDATE runs SET server = ?, attempt = attempt + 1, state = 'running', ended_at = NULL, "
                "stop_reason = NULL, settlement = NULL, request = ?, "
                "warnings = ? WHERE key = ? AND attempt = ?",
                (owner.id, request.model_dump_json(), json.dumps(warnings), self.key, self.attempt),
            )
            return bool(cursor.rowcount)

        return Ledger(self.db, self.key, self.attempt + 1) if await self.db.write(apply) else None

    def set_run(self, then: Callable[[], object] | None = None, **values: object) -> None:
        columns, parameters = _assignments(values)
        sql = f"UPDATE runs SET {columns} WHERE key = ? AND attempt = ?"
        self.db.post(sql, [*parameters, self.key, self.attempt], then)

    def set_jobs(
        self, where: str, *parameters: object, then: Callable[[], object] | None = None, **values: object
    ) -> None:
        columns, assigned = _assignments(values | {"changed": stamp()} if "state" in values else values)
        sql = f"UPDATE jobs SET {columns} WHERE run = ? AND {where} AND {_STILL_OURS}"
        self.db.post(sql, [*assigned, self.key, *parameters, self.key, self.attempt], then)

    def add_job(self, number: int, job: JobRequest) -> None:
        sql = (
            "INSERT OR REPLACE INTO jobs (run, job, agent, task, "
            f"cwd) SELECT ?, ?, ?, ?, ? WHERE {_STILL_OURS}"
        )
        self.db.post(sql, [self.key, number, *map(storable, job), self.key, self.attempt])

    def requeue(self, numbers: Sequence[int]) -> None:
        chosen = "job IN (SELECT value FROM json_each(?))"
        self.set_jobs(chosen, json.dumps(numbers), then=None, state="queued", output_bytes=None, **_NO_ENDING)

    def start_job(self, number: int, seconds: float | None) -> None:
        ends = seconds and time.monotonic() + seconds
        self.set_jobs("job = ? AND state = 'queued'", number, state="running", ends_monotonic=ends)

    def unblock_job(self, number: int) -> None:
        self.set_jobs("job = ? AND state = 'blocked'", number, then=None, state="running", **_NO_QUESTION)

    def block_job(
        self, number: int, kind: str, text: str, question_id: str, then: Callable[[], object]
    ) -> None:
        self.set_jobs(
            "job = ?", number, state="blocked", question=text, question_kind=kind, question_id=question_id
        )
        self.db.post("UPDATE runs SET asked = asked + 1 WHERE key = ?", [self.key], then)

    def settle_job(self, number: int, ending: Settlement, then: Callable[[], object] | None) -> None:
        self.set_jobs(
            "job = ?",
            number,
            then=then,
            state=ending.state,
            exit_code=ending.exit_code,
            stop_reason=ending.stop and ending.stop.reason,
            settlement=ending.card,
            resource_limit=ending.resource_limit,
            error=ending.error,
            advice=ending.advice,
            output_bytes=ending.output_bytes,
            iterations=ending.iterations,
            **_NO_QUESTION,
        )

    def stop_jobs(self, stop: Stop, states: Sequence[str], number: int | None = None) -> None:
        """Settles jobs that have no session to do it."""
        before, after = stop.card(-1).split("-1", 1)
        sql = (
            "UPDATE jobs SET state = 'stopped', changed = ?, "
            "stop_reason = ?, settlement = ? || iterations || ?, "
            "question = NULL, question_kind = NULL, question_id = NULL WHERE run = ? "
            f"AND state IN (SELECT value FROM json_each(?)) AND job = coalesce(?, job) AND {_STILL_OURS}"
        )
        chosen = [self.key, json.dumps(states), number]
        self.db.post(sql, [stamp(), stop.reason, before, after, *chosen, self.key, self.attempt])

    def spend(self, number: int, usd: float) -> None:
        self.db.post(
            "UPDATE jobs SET cost_usd = cost_usd + ? WHERE run = ? AND job = ?", [usd, self.key, number]
        )
        self.db.post("UPDATE runs SET cost_usd = coalesce(cost_usd, 0) + ? WHERE key = ?", [usd, self.key])

    def say(self, kind: str, sender: str, text: str) -> None:
        shown = (
            text if len(text) <= _CHANNEL_CHARS else f"{text[:1000]}\n[…]\n{text[1000 - _CHANNEL_CHARS :]}"
        )
        sql = f"INSERT INTO channel (run, at, kind, sender, text) SELECT ?, ?, ?, ?, ? WHERE {_STILL_OURS}"
        self.db.post(sql, [self.key, time.time(), kind, sender, storable(shown), self.key, self.attempt])

    def worktree_opened(self, number: int | None, worktree: Worktree) -> None:
        record = worktree_codec().dump_json(worktree).decode()
        sql = "INSERT OR REPLACE INTO worktrees VALUES (?, ?, ?, 1, ?)"
        self.db.post(sql, [self.key, str(worktree.owner), number, record])

    def worktree_saved(self, number: int | None, changes: Changes) -> None:
        """`number` is None for a fleet's worktree, whose branch is all its jobs'."""
        self.set_jobs("job = coalesce(?, job)", number, branch=changes.branch, diffstat=changes.diffstat)
        if number is None:
            self.set_run(branch=changes.branch, diffstat=changes.diffstat)
        sql = f"UPDATE worktrees SET open = 0 WHERE run = ? AND job IS ? AND {_STILL_OURS}"
        self.db.post(sql, [self.key, number, self.key, self.attempt])

    def settle_run(self, ending: Settlement | None, then: Callable[[], object] | None = None) -> None:
        """Without `ending`, the run ends as its jobs did."""

        def apply(connection: sqlite3.Connection) -> None:
            outcome: tuple[str, str | None, str]
            if ending:
                outcome = (ending.state, ending.stop.reason if ending.stop else None, ending.card)
            else:
                outcome = _outcome_of_jobs(connection, self.key)
            connection.execute(
                "UPDATE runs SET state = ?, stop_reason = ?, settlement = ?, ended_at = ?, activity = NULL "
                "WHERE key = ? AND attempt = ?",
                [*map(storable, outcome), time.time(), self.key, self.attempt],
            )

        self.db.post_function(apply, then)


def _outcome_of_jobs(connection: sqlite3.Connection, key: int) -> tuple[str, str | None, str]:
    counts = dict(connection.execute("SELECT state, count(*) FROM jobs WHERE run = ? GROUP BY state", [key]))
    total = sum(counts.values())
    first = "SELECT job, stop_reason, settlement FROM jobs WHERE run = ? AND state = ? ORDER BY job LIMIT 1"
    stopped = connection.execute(first, [key, "stopped"]).fetchone()
    if failed := connection.execute(first, [key, "failed"]).fetchone():
        summary = f"✗ failed: {counts['failed']} of {total} jobs · read the first, job {failed['job']}"
        return "failed", stopped and stopped["stop_reason"], failed["settlement"] if total == 1 else summary
    if stopped:
        return "stopped", stopped["stop_reason"], stopped["settlement"]
    return "done", None, "✓ done" if total == 1 else f"✓ done: all {total} jobs"
