"""The reads that any process makes."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import EllipsisType
from typing import Any

from anyio.abc import TaskGroup

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.runs.request import RunRequest
from mur_mcp.runs.store.database import Database
from mur_mcp.runs.store.records import (
    UNKNOWN,
    AttemptRecord,
    ChangeRecord,
    ChannelEvent,
    JobRecord,
    Owner,
    RunRecord,
    question_codec,
)
from mur_mcp.runs.store.writer import Roster, RunWriter
from mur_mcp.workspace.kept import state_of

# Status lists jobs in these states first, in this order.
LISTED_FIRST = ("blocked", "failed", "stopped", "running")

_RUN_FIELDS = [field.name for field in fields(RunRecord)][:-1]
_ATTEMPT_FIELDS = [field.name for field in fields(AttemptRecord)]
_JOB_FIELDS = [field.name for field in fields(JobRecord)]
_RUNS = (
    f"SELECT {', '.join(f'runs.{name}' for name in _RUN_FIELDS)}, servers.* "
    "FROM runs JOIN servers ON servers.id = runs.server"
)
_JOBS = f"SELECT {', '.join(_JOB_FIELDS)} FROM jobs WHERE run = ?"
_AMONG = "IN (SELECT value FROM json_each(?))"
_ONCE = "makers.rowid = (SELECT min(rowid) FROM makers WHERE change_set = sets.id)"
_HAS_CHANGES = "(sets.state NOT NULL OR json_array_length(summary, '$.notes'))"


class Store:
    """Every server's runs, in one SQLite file. It answers all reads, and gives out the writers.

    A run is named by its `key` here. Nothing outside this package sees SQL or the database.
    """

    def __init__(self, home: Home, tasks: TaskGroup) -> None:
        self.home = home
        self._db = db = Database(home, tasks)
        self.snapshot, self.catch_up, self.was_removed, self.close = (
            db.snapshot,
            db.catch_up,
            db.was_removed,
            db.close,
        )
        self.roster = Roster(db)

    @property
    def problem(self) -> MurError | None:
        """Why state changes are waiting to be written, if they are."""
        return self._db.problem

    def writer(self, run: RunRecord) -> RunWriter:
        return RunWriter(self._db, run.key, run.attempt)

    def find(self, run_id: str) -> RunRecord | None:
        return next(iter(self._runs("WHERE runs.id = ?", run_id)), None)

    def run(self, run_id: str) -> RunRecord:
        if found := self.find(run_id):
            return found
        recent = [row[0] for row in self._db.rows("SELECT id FROM runs ORDER BY key DESC LIMIT 200")]
        remedy = f"{nearest(run_id, recent)} (status without a run_id lists recent runs)"
        raise MurError("E-ARG-002", f"no run recorded with id {quoted(run_id)}", remedy)

    def recent_runs(self, limit: int, before_key: int | None = None, text: str = "") -> list[RunRecord]:
        """Newest first, those with `text` in their id, their fleet or any job."""
        words = "printf('%s %s %s %s %s', runs.id, fleet, name, cwd, task)"
        a_job = f"SELECT 1 FROM jobs WHERE run = key AND instr(casefold({words}), casefold(?1))"
        found = f"instr(casefold(runs.id), casefold(?1)) OR EXISTS ({a_job})"
        return self._runs(
            f"WHERE ({found}) AND key < ?2 ORDER BY key DESC LIMIT ?3", text, before_key or 2**62, limit
        )

    def unended_runs(self) -> list[RunRecord]:
        return self._runs("WHERE ended_at IS NULL ORDER BY key DESC")

    def runs_starting_with(self, prefix: str, limit: int) -> list[RunRecord]:
        clause = "WHERE substr(runs.id, 1, length(?1)) = ?1 ORDER BY key DESC LIMIT ?2"
        return self._runs(clause, prefix, limit)

    def fleet_runs(self, fleet_or_id: str) -> list[RunRecord]:
        return self._runs("WHERE fleet = ?1 OR runs.id = ?1 ORDER BY key DESC LIMIT 200", fleet_or_id)

    def runs_quiet_since(self, cutoff: float) -> list[RunRecord]:
        """Those that ended, or whose owner last beat, before `cutoff`."""
        return self._runs("WHERE ended_at < ?1 OR (ended_at IS NULL AND beat_wall < ?1)", cutoff)

    def runs_with_unsaved_work(self) -> list[RunRecord]:
        return self._runs("WHERE key IN (SELECT run FROM change_sets WHERE closed_at IS NULL)")

    def dead_runs_in_place(self) -> list[RunRecord]:
        """Those with a change set still open in a user's folder, and no server."""
        runs = self._runs("WHERE key IN (SELECT run FROM change_sets WHERE closed_at IS NULL AND in_place)")
        gone = {owner.id for owner in {run.owner for run in runs} if owner.liveness() == "dead"}
        return [run for run in runs if run.owner.id in gone]

    def run_folders(self) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT folder FROM runs")}

    def owners(self) -> list[Owner]:
        return [Owner(*row) for row in self._db.rows("SELECT * FROM servers")]

    def request(self, run: RunRecord) -> RunRequest:
        return RunRequest.model_validate_json(
            self._db.rows("SELECT request FROM runs WHERE key = ?", run.key)[0][0]
        )

    def checkpoint(self, key: int) -> str | None:
        checkpoint: str | None = self._db.rows("SELECT checkpoint FROM runs WHERE key = ?", key)[0][0]
        return checkpoint

    def environment(self, run: RunRecord) -> dict[str, str | None] | None:
        """Of the server that last started it. A secret has its name there, and no value."""
        text = self._db.rows("SELECT environment FROM runs WHERE key = ?", run.key)[0][0]
        return json.loads(text) if text else None

    def attempts_made(self, key: int) -> int:
        return int(self._db.rows("SELECT total(attempt) FROM jobs WHERE run = ?", key)[0][0])

    def working_seconds(self, run: RunRecord) -> float:
        """For how long any attempt was under way."""
        spans = "SELECT started_at, coalesce(ended_at, ?2) AS ended FROM {} WHERE run = ?1 AND started_at"
        before = "max(ended) OVER (ORDER BY started_at ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        sql = (
            "SELECT total(max(0, ended - max(started_at, coalesce(before, 0)))) "
            f"FROM (SELECT *, {before} AS before "
            f"FROM ({spans.format('jobs')} UNION ALL {spans.format('earlier_attempts')}))"
        )
        lost = [] if run.live else self.jobs_in(run.key, ("running", "blocked"))
        until = max((run.last_sign_of_life(job.job) for job in lost), default=time.time())
        return float(self._db.rows(sql, run.key, until)[0][0])

    def has_order(self, key: int) -> bool:
        return bool(self._db.rows("SELECT 1 FROM jobs WHERE run = ? AND after != '[]' LIMIT 1", key))

    def has_wrong_port(self, key: int) -> bool:
        return any(
            job.facts.get("wrong_port") for job in self._jobs(key, "AND state = 'running' AND ready NOT NULL")
        )

    def outside_job(self, name: str) -> tuple[RunRecord, JobRecord]:
        """By `RUN/NAME` or `RUN/NUMBER`."""
        run_id, _, job = name.partition("/")
        run = self.run(run_id)
        is_number = re.fullmatch("[0-9]{1,9}", job) and not self._jobs(run.key, "AND name = ?", job)
        return run, self.job(run, int(job) if is_number else job)

    def followed(self, run: RunRecord, name: str) -> tuple[RunRecord, JobRecord] | None:
        """What one of a job's `after` names. None if its run is forgotten."""
        with suppress(MurError):
            return run, self.job(run, name)
        with suppress(MurError):
            return self.outside_job(name)
        return None

    def services_since(self, moment: float) -> list[tuple[RunRecord, JobRecord]]:
        """Those of any run that have been under way since then."""
        sql = (
            "SELECT id, job FROM jobs JOIN runs ON key = run "
            "WHERE ready NOT NULL AND started AND jobs.ended_at {}"
        )
        rows = self._db.rows(f"{sql.format('IS NULL')} UNION ALL {sql.format('> ?')}", moment)
        found = [(self.run(run_id), self.job(self.run(run_id), job)) for run_id, job in rows]
        return [(run, job) for run, job in found if job.ended_at or run.live]

    def counts(self, key: int) -> dict[str, int]:
        sql = "SELECT state, count(*) FROM jobs WHERE run = ? AND job >= 0 GROUP BY state"
        return dict(self._db.rows(sql, key))

    def deadlines(self, key: int) -> dict[int, float]:
        """When each job under way must end, in monotonic time."""
        sql = "SELECT job, ends_monotonic FROM jobs WHERE run = ? AND state IN ('running', 'blocked')"
        return {job: end for job, end in self._db.rows(sql, key) if end is not None}

    def jobs(self, key: int, limit: int = -1) -> list[JobRecord]:
        """A fleet's checks come first."""
        return self._jobs(key, "ORDER BY job LIMIT ?", limit)

    def jobs_in(self, key: int, states: Sequence[str]) -> list[JobRecord]:
        return self._jobs(key, f"AND state {_AMONG} ORDER BY job", json.dumps(states))

    def jobs_numbered(self, key: int, numbers: Sequence[int]) -> list[JobRecord]:
        return self._jobs(key, f"AND job {_AMONG} ORDER BY job", json.dumps(numbers))

    def job_numbers(self, run: RunRecord, state: str = "", text: str = "") -> list[int]:
        """Those that are in `state` and have `text` in their name or task. An empty one allows all."""
        # A fleet's jobs have names that start with their round, and its checks have negative numbers.
        order = "CAST(name AS INTEGER), job < 0, abs(job)" if run.fleet else "job"
        sql = (
            "SELECT job FROM jobs WHERE run = ?1 AND ?2 IN ('', state) AND (?3 IN ('', CAST(job AS TEXT)) "
            f"OR instr(casefold(printf('%s %s', name, task)), casefold(?3))) ORDER BY {order}"
        )
        return [row[0] for row in self._db.rows(sql, run.key, state, text)]

    def job(self, run: RunRecord, job: int | str) -> JobRecord:
        """By its number or its name."""
        if isinstance(job, str):
            if found := self._jobs(run.key, "AND name = ? ORDER BY changed DESC", job):
                return found[0]
            names = self._db.rows("SELECT name FROM jobs WHERE run = ? AND name NOT NULL LIMIT 500", run.key)
            remedy = nearest(job, [row[0] for row in names]) if names else "its jobs have only numbers"
        else:
            if abs(job) < 2**31 and (found := self._jobs(run.key, "AND job = ?", job)):
                return found[0]
            total = sum(self.counts(run.key).values())
            remedy = f"its jobs are 0 to {total - 1}" if total else "it has no jobs yet"
        raise MurError("E-ARG-002", f"run {run.id} has no job {quoted(job)}", remedy)

    def earlier_attempts(self, key: int, job: int | None = None) -> list[AttemptRecord]:
        """Every attempt but each job's latest, which its JobRecord holds."""
        sql = (
            f"SELECT {', '.join(_ATTEMPT_FIELDS)} FROM earlier_attempts "
            "WHERE run = ? AND job = coalesce(?, job) ORDER BY job, attempt"
        )
        return [AttemptRecord(**_decoded(_ATTEMPT_FIELDS, row)) for row in self._db.rows(sql, key, job)]

    def last_change(self, key: int) -> int:
        sql = "SELECT max(changed) FROM jobs WHERE run = ? AND state IN (?, ?, ?, ?)"
        return int(self._db.rows(sql, key, *LISTED_FIRST)[0][0] or 0)

    def jobs_that_were(
        self, key: int, state: str, as_of: int, after: int, limit: int, *, one_of_each_kind: bool
    ) -> list[JobRecord]:
        """Those past the number `after` that have been in `state` since `as_of`."""
        chosen = "state = ?2 AND changed <= ?3"
        if one_of_each_kind:
            among = f"FROM jobs WHERE run = ?1 AND job >= 0 AND {chosen}"
            chosen = f"job IN (SELECT min(job) {among} GROUP BY coalesce(likeness, job))"
        return self._jobs(key, f"AND {chosen} AND job > ?4 ORDER BY job LIMIT ?5", state, as_of, after, limit)

    def remaining_jobs(
        self, key: int, as_of: int, after: int, limit: int, *, only_problems: bool
    ) -> list[JobRecord]:
        """Those that `jobs_that_were` gives for none of LISTED_FIRST."""
        listed = "+state IN (?, ?, ?, ?)"
        chosen = f"{listed} AND changed > ?" if only_problems else f"NOT ({listed} AND changed <= ?)"
        clause = f"AND {chosen} AND job > ? ORDER BY job LIMIT ?"
        return self._jobs(key, clause, *LISTED_FIRST, as_of, after, limit)

    def jobs_like(self, key: int, job: JobRecord, as_of: int) -> list[int]:
        """The later jobs that ended as this one did."""
        sql = (
            "SELECT job FROM jobs WHERE run = ?1 AND state = ?2 AND job > ?3 AND changed <= ?4 AND "
            "likeness = (SELECT likeness FROM jobs WHERE run = ?1 AND job = ?3) ORDER BY job"
        )
        return [row[0] for row in self._db.rows(sql, key, job.state, job.job, as_of)]

    def jobs_with_changes(self, key: int, limit: int) -> list[JobRecord]:
        saved = (
            "SELECT job FROM makers JOIN change_sets ON id = change_set "
            "WHERE makers.run = ?1 AND closed_at AND NOT in_place"
        )
        return self._jobs(key, f"AND job IN ({saved}) ORDER BY job LIMIT ?2", limit)

    def flaky_jobs(self, key: int) -> list[int]:
        sql = (
            "SELECT job FROM jobs WHERE run = ?1 AND json_extract(facts, '$.flaky') "
            "AND job IN (SELECT job FROM earlier_attempts WHERE run = ?1) ORDER BY job"
        )
        return [row[0] for row in self._db.rows(sql, key)]

    def change_sets(self, key: int, job: int | EllipsisType | None = ...) -> list[ChangeRecord]:
        """Oldest first: one job's, with None a fleet's, or each set of the run once."""
        if job is ...:
            return self._sets(f"{_ONCE} AND sets.run = ? ORDER BY sets.id", key)
        return self._sets("makers.run = ? AND job IS ? ORDER BY sets.id", key, job)

    def change_set(self, key: int, job: int | None, attempt: int | None = None) -> ChangeRecord | None:
        """With no attempt, the latest that has one."""
        return next(
            (each for each in reversed(self.change_sets(key, job)) if attempt in (None, each.attempt)), None
        )

    def makers(self, record: ChangeRecord) -> list[int]:
        """The jobs that share it."""
        sql = "SELECT DISTINCT job FROM makers WHERE change_set = ? AND job NOT NULL ORDER BY job"
        return [row[0] for row in self._db.rows(sql, record.id)]

    def overlapping(self, record: ChangeRecord) -> list[tuple[str, int | None, str | None, bool]]:
        """Up to 50 other jobs that worked there meanwhile: run, number, name, and if they share the set."""
        nested = "(instr(project || '/', ?1 || '/') = 1 OR instr(?1 || '/', project || '/') = 1)"
        during = (
            f"SELECT id FROM change_sets WHERE closed_at {{}} AND opened_at < ?3 AND in_place AND {nested}"
        )
        sql = (
            "SELECT DISTINCT runs.id, job, name, change_set = ?4 FROM makers JOIN runs ON key = run "
            f"LEFT JOIN jobs USING (run, job) WHERE change_set IN ({during.format('>= ?2')} UNION "
            f"{during.format('IS NULL')}) AND NOT (runs.id = ?5 AND coalesce(job = ?6, ?6 IS NULL)) "
            "ORDER BY 4 DESC, run, job LIMIT 50"
        )
        span = (record.opened_at, record.closed_at or time.time())
        rows = self._db.rows(sql, str(record.project), *span, record.id, record.run_id, record.job)
        return [(run, job, name, bool(shares)) for run, job, name, shares in rows] if record.in_place else []

    def project_changes(
        self, project: Path | str, state: str = "", before: int | None = None, limit: int = 50
    ) -> list[ChangeRecord]:
        """Newest first."""
        chosen = f"{_ONCE} AND project = ?1 AND {_HAS_CHANGES} AND ?2 IN ('', sets.state) AND sets.id < ?3"
        return self._sets(
            f"{chosen} ORDER BY sets.id DESC LIMIT ?4", str(project), state, before or 2**62, limit
        )

    def projects(self) -> list[tuple[Path, int, int]]:
        """Each with its number of change sets, and of unapplied ones. The latest to change is first."""
        sql = "SELECT project, count(*), total(state = 'unapplied') FROM change_sets AS sets"
        rows = self._db.rows(f"{sql} WHERE {_HAS_CHANGES} GROUP BY project ORDER BY max(id) DESC")
        return [(Path(project), sets, int(unapplied)) for project, sets, unapplied in rows]

    def runs_with_changes_in(self, states: Sequence[str]) -> list[RunRecord]:
        return self._runs(
            f"WHERE key IN (SELECT run FROM change_sets WHERE state {_AMONG})", json.dumps(states)
        )

    def channel(self, key: int, last: int = -1) -> list[ChannelEvent]:
        sql = "SELECT at, kind, sender, text FROM channel WHERE run = ? ORDER BY seq DESC LIMIT ?"
        return [ChannelEvent(*row) for row in reversed(self._db.rows(sql, key, last))]

    def _runs(self, clause: str, *parameters: object) -> list[RunRecord]:
        records = []
        for row in self._db.rows(f"{_RUNS} {clause}", *parameters):
            values = dict(zip(_RUN_FIELDS, row, strict=False))
            values.update(folder=self.home.runs / values["folder"], warnings=json.loads(values["warnings"]))
            records.append(RunRecord(**values, owner=Owner(*row[len(_RUN_FIELDS) :])))
        return records

    def _sets(self, clause: str, *parameters: object) -> list[ChangeRecord]:
        sql = (
            "SELECT runs.folder, sets.folder, number, project, sets.state, summary, in_place, opened_at, "
            "closed_at, sets.id, runs.id, job, makers.attempt FROM change_sets AS sets "
            f"JOIN makers ON change_set = sets.id JOIN runs ON key = sets.run WHERE {clause}"
        )
        records = []
        for run, folder, number, project, state, summary, in_place, opened, closed, *whose in self._db.rows(
            sql, *parameters
        ):
            folder = self.home.runs / run / folder
            state = state_of(folder, number) if state == UNKNOWN else state
            values: tuple[Any, ...] = (
                *whose,
                folder,
                number,
                Path(project),
                bool(in_place),
                opened,
                closed,
                state,
            )
            records.append(ChangeRecord(*values, **json.loads(summary)))
        return records

    def _jobs(self, key: int, clause: str, *parameters: object) -> list[JobRecord]:
        return [
            JobRecord(**_decoded(_JOB_FIELDS, row))
            for row in self._db.rows(f"{_JOBS} {clause}", key, *parameters)
        ]


def _decoded(names: Sequence[str], row: Sequence[Any]) -> dict[str, Any]:
    values = dict(zip(names, row, strict=True))
    values["facts"] = json.loads(values["facts"] or "{}")
    if "after" in values:
        values["after"] = tuple(json.loads(values["after"] or "[]"))
        values["ports"] = tuple(map(tuple, json.loads(values["ports"]))) if values["ports"] else ()
        values["asking"] = values["asking"] and question_codec().validate_python(json.loads(values["asking"]))
    return values
