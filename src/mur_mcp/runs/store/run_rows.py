"""Making, claiming and forgetting the rows of runs and of their owners."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store.codecs import request_text
from mur_mcp.runs.store.database import Database
from mur_mcp.runs.store.records import Owner, RunRecord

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
