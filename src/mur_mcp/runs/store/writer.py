"""Every change to the store's rows."""

import json
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import anyio

from mur_mcp.job.seam import Question, Settlement, Stop
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store.database import Database, storable
from mur_mcp.runs.store.records import UNFINISHED, AttemptRecord, Facts, Owner, RunRecord, question_codec
from mur_mcp.workspace.changes import Changes

_AMONG = "IN (SELECT value FROM json_each(?))"
_NO_QUESTION = {"asking": None, "question_id": None}
_ATTEMPT = ", ".join(field.name for field in fields(AttemptRecord))
_OF_ONE_ATTEMPT = (
    "asked_by auto_approve started_at ready_at ended_at ends_monotonic exit_code stop_reason settlement "
    "resource_limit error error_code advice output_bytes facts likeness"
)
_OF_A_SUMMARY = ("branch", "diffstat", "count", "paths", "notes", "runs_later")
_THE_SET = "run = ?1 AND folder = ?2 AND number = ?3"
_CHANNEL_CHARS = 4000
_SAVE_OWNER = "INSERT OR REPLACE INTO servers VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
# One statement: with one for each job, the writing thread would queue for the GIL 10,000 times.
_INSERT_JOBS = (
    f"INSERT INTO jobs (run, job, {', '.join(JobRequest._fields)}) SELECT ?, key, "
    + ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(JobRequest._fields)))
    + " FROM json_each(?)"
)


@dataclass(frozen=True)
class Roster:
    """Which runs there are, who owns each, and what has become of their changes."""

    _db: Database

    async def add(
        self, run_id: str, folder: str, request: RunRequest, jobs: Sequence[JobRequest], owner: Owner
    ) -> "RunWriter | None":
        """None if the id is taken."""
        self._db.keep_reserve()
        sql = (
            "INSERT OR IGNORE INTO runs (id, folder, server, started_at, fleet, max_concurrency, digest, "
            "request, warnings) VALUES (?, ?, ?, ?, ?, ?, ?, ?, '[]')"
        )
        call = (request.fleet, request.max_concurrency, request.digest(jobs), request.model_dump_json())

        def insert(connection: sqlite3.Connection) -> RunWriter | None:
            connection.execute(_SAVE_OWNER, astuple(owner))
            cursor = connection.execute(sql, (run_id, folder, owner.id, time.time(), *call))
            if not (key := cursor.rowcount and cursor.lastrowid):
                return None
            connection.execute(_INSERT_JOBS, (key, json.dumps(jobs)))
            return RunWriter(self._db, key, 0)

        return await self._db.write(insert)

    async def claim(self, run: RunRecord, owner: Owner) -> "RunWriter | None":
        """Makes the run `owner`'s. None if somebody else has just claimed it."""
        self._db.keep_reserve()
        self.beat(owner)
        sql = (
            "UPDATE runs SET server = ?, attempt = attempt + 1, state = 'running', ended_at = NULL, "
            "stop_reason = NULL, settlement = NULL, standstill = NULL WHERE key = ? AND attempt = ?"
        )
        claimed = await self._db.write(lambda db: db.execute(sql, (owner.id, run.key, run.attempt)).rowcount)
        return RunWriter(self._db, run.key, run.attempt + 1) if claimed else None

    async def forget(self, run: RunRecord) -> bool:
        """False if it has been resumed meanwhile."""
        sql = "DELETE FROM runs WHERE key = ? AND attempt = ?"
        return await self._db.write(lambda db: db.execute(sql, (run.key, run.attempt)).rowcount > 0)

    async def set_states(self, states: Mapping[int, str | None]) -> None:
        """Of change sets, by id. Any server may, whoever owns their run."""
        rows = [(state, number) for number, state in states.items()]
        await self._db.write(lambda db: db.executemany("UPDATE change_sets SET state = ? WHERE id = ?", rows))

    def beat(self, owner: Owner) -> None:
        self._db.post(lambda db: db.execute(_SAVE_OWNER, astuple(owner)))

    def forget_if_idle(self, owner: Owner) -> None:
        sql = "DELETE FROM servers WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM runs WHERE server = ?1)"
        self._db.post(lambda db: db.execute(sql, [owner.id]))


@dataclass(frozen=True)
class RunWriter:
    """Writes for one owner of one run. They are dropped once somebody else has taken the run over."""

    _db: Database
    key: int
    attempt: int

    def is_lost(self) -> bool:
        return self._db.was_removed()

    def after_commit(self, then: Callable[[], object]) -> None:
        self._db.after_commit(then)

    async def committed(self) -> None:
        """Returns once the writes so far have landed, however long the store refuses them."""
        self.after_commit((landed := anyio.Event()).set)
        await landed.wait()

    async def flush(self) -> None:
        """The same, but it raises if the store refuses."""
        await self._db.write(lambda _: None)

    def set_run(self, **values: object) -> None:
        self._post(f"UPDATE runs SET {' = ?, '.join(values)} = ? WHERE key = ?", *values.values(), self.key)

    def set_job(self, number: int, **values: object) -> None:
        self._set_jobs("job = ?", [number], values)

    def add_job(self, number: int, job: JobRequest) -> None:
        self._post(
            "INSERT OR REPLACE INTO jobs (run, job, agent, task, name, after, changed) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(self.key, number, job.agent, job.task, job.name, json.dumps(job.after), time.time_ns()),
        )

    def requeue(self, numbers: Sequence[int]) -> None:
        """An attempt that had begun is kept, and the job's row goes on to the next."""
        which, chosen = f"WHERE run = ? AND job {_AMONG}", (self.key, json.dumps(numbers))
        keep = f"INSERT OR REPLACE INTO earlier_attempts (run, {_ATTEMPT}) SELECT run, {_ATTEMPT} FROM jobs"
        self._post(f"{keep} {which} AND started", *chosen)
        cleared = ", ".join(f"{name} = NULL" for name in _OF_ONE_ATTEMPT.split())
        advance = "UPDATE jobs SET attempt = attempt + started, started = 0, state = 'queued', changed = ?"
        self._post(f"{advance}, {cleared} {which}", time.time_ns(), *chosen)

    def start_job(
        self, number: int, request: RunRequest, seconds: float | None, loopback: str | None
    ) -> None:
        self.set_job(
            number,
            state="running",
            started=True,
            loopback=loopback,
            asked_by=request.via,
            auto_approve=request.yes,
            started_at=time.time(),
            ends_monotonic=seconds and time.monotonic() + seconds,
        )

    def block_job(self, number: int, question: Question, question_id: str) -> None:
        asking = json.dumps(question_codec().dump_python(question), ensure_ascii=False)
        self.set_job(number, state="blocked", asking=asking, question_id=question_id)
        self.need_caller()

    def need_caller(self) -> None:
        self._post("UPDATE runs SET asked = asked + 1 WHERE key = ?", self.key)

    def unblock_job(self, number: int) -> None:
        self._set_jobs("job = ? AND state = 'blocked'", [number], {"state": "running", **_NO_QUESTION})

    def settle_job(self, number: int, ending: Settlement, facts: Facts, likeness: str | None) -> None:
        kept = (
            "state",
            "exit_code",
            "resource_limit",
            "error",
            "error_code",
            "advice",
            "output_bytes",
            "iterations",
        )
        self.set_job(
            number,
            ended_at=time.time(),
            stop_reason=ending.stop and ending.stop.reason,
            settlement=ending.card,
            facts=json.dumps(facts),
            likeness=likeness,
            serving=False,
            **{name: getattr(ending, name) for name in kept},
            **_NO_QUESTION,
        )

    def stop_jobs(self, stop: Stop, numbers: Sequence[int] | None = None, at: float | None = None) -> None:
        """Settles unfinished jobs, by default all, that have no attempt under way to do it."""
        chosen = () if numbers is None else (json.dumps(numbers),)
        # The plus keeps SQLite from walking every queued job to find a few.
        which = f"+state IN (?, ?, ?) AND job {_AMONG}" if chosen else "state IN (?, ?, ?)"
        self._apply(lambda db: db.create_function("card", 1, stop.card))
        self._post(
            "UPDATE jobs SET state = 'stopped', changed = ?, stop_reason = ?, settlement = card(iterations), "
            "ended_at = max(started_at, ?), likeness = CASE WHEN started THEN NULL ELSE ? END, "
            f"asking = NULL, serving = 0, question_id = NULL WHERE run = ? AND {which}",
            *(time.time_ns(), stop.reason, at or time.time(), stop.reason, self.key, *UNFINISHED, *chosen),
        )

    def spend(self, number: int, usd: float) -> None:
        """It counts even after a take-over, since the money is gone."""

        def apply(db: sqlite3.Connection) -> None:
            db.execute(
                "UPDATE jobs SET cost_usd = cost_usd + ? WHERE run = ? AND job = ?", [usd, self.key, number]
            )
            db.execute("UPDATE runs SET cost_usd = coalesce(cost_usd, 0) + ? WHERE key = ?", [usd, self.key])

        self._db.post(apply)

    def set_cap(self, usd: float | None) -> None:
        """Also marks the run as one that can cost money."""
        self._post(
            "UPDATE runs SET cost_cap = ?, cost_usd = coalesce(cost_usd, 0) WHERE key = ?", usd, self.key
        )

    def say(self, kind: str, sender: str, text: str) -> None:
        if len(text) > _CHANNEL_CHARS:
            text = f"{text[:1000]}\n[…]\n{text[1000 - _CHANNEL_CHARS :]}"
        sql = "INSERT INTO channel (run, at, kind, sender, text) VALUES (?, ?, ?, ?, ?)"
        self._post(sql, self.key, time.time(), kind, sender, text)

    def changes_opened(
        self, job: int | None, attempt: int, folder: str, number: int, project: Path, in_place: bool
    ) -> None:
        """`folder` is relative to the run's."""
        key = (self.key, folder, number)
        sql = "INSERT OR IGNORE INTO change_sets (run, folder, number, project, in_place, opened_at) VALUES"
        self._post(f"{sql} (?, ?, ?, ?, ?, ?)", *key, str(project), in_place, time.time())
        self._post(
            f"INSERT INTO makers SELECT id, run, ?4, ?5 FROM change_sets WHERE {_THE_SET}", *key, job, attempt
        )

    def changes_saved(self, folder: str, changes: Changes) -> None:
        key, shown = (self.key, folder, changes.number), (changes.branch, changes.diffstat)
        summary = json.dumps({name: getattr(changes, name) for name in _OF_A_SUMMARY})
        sql = f"UPDATE change_sets SET closed_at = ?4, state = ?5, summary = ?6 WHERE {_THE_SET}"
        self._post(sql, *key, time.time(), changes.state, summary)
        if folder == ".":
            # A fleet's changes are those of all its jobs.
            self.set_run(branch=changes.branch, diffstat=changes.diffstat)
            self._set_jobs("1", [], {"branch": changes.branch, "diffstat": changes.diffstat})
        makers = f"SELECT job FROM makers WHERE change_set = (SELECT id FROM change_sets WHERE {_THE_SET})"
        self._post(
            f"UPDATE jobs SET branch = ?4, diffstat = ?5 WHERE run = ?1 AND job IN ({makers})", *key, *shown
        )
        if not (changes.state or changes.diffstat or changes.notes or changes.warnings):
            self._post(f"DELETE FROM change_sets WHERE {_THE_SET}", *key)

    def settle_run(self, ending: Settlement | None) -> None:
        """Without `ending`, the run ends as its jobs did."""

        def apply(db: sqlite3.Connection) -> None:
            own = ending and (ending.state, ending.stop and ending.stop.reason, ending.card)
            db.execute(
                "UPDATE runs SET state = ?, stop_reason = ?, settlement = ?, ended_at = ?, activity = NULL, "
                "standstill = NULL WHERE key = ?",
                [*map(storable, own or _outcome_of_jobs(db, self.key)), time.time(), self.key],
            )

        self._apply(apply)

    def _set_jobs(self, condition: str, parameters: Sequence[object], values: dict[str, object]) -> None:
        values = values | {"changed": time.time_ns()} if "state" in values else values
        sql = f"UPDATE jobs SET {' = ?, '.join(values)} = ? WHERE run = ? AND {condition}"
        self._post(sql, *values.values(), self.key, *parameters)

    def _post(self, sql: str, *parameters: object) -> None:
        self._apply(lambda db: db.execute(sql, [*map(storable, parameters)]))

    def _apply(self, change: Callable[[sqlite3.Connection], object]) -> None:
        ours = "SELECT 1 FROM runs WHERE key = ? AND attempt = ?"
        self._db.post(lambda db: db.execute(ours, (self.key, self.attempt)).fetchall() and change(db))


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
