"""The store's tables. A release that changes them appends a step here and never edits an earlier one."""

import os
import sqlite3
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError


def _migrate_files(connection: sqlite3.Connection, home: Home) -> None:
    if rows := connection.execute("SELECT owner, record FROM all_workspaces").fetchall():
        from mur_mcp.workspace.migration import finish_migration, migrate_workspace

        for folder, record in rows:
            migrate_workspace(home, Path(folder), record)
        finish_migration(home)


MIGRATIONS = (
    (
        """CREATE TABLE servers (
            id TEXT PRIMARY KEY, pid INTEGER NOT NULL, identity TEXT NOT NULL, bell TEXT NOT NULL,
            beat_wall REAL NOT NULL, beat_monotonic REAL NOT NULL, stale_after REAL NOT NULL
        )""",
        """CREATE TABLE runs (
            key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, folder TEXT NOT NULL,
            server TEXT NOT NULL, attempt INTEGER NOT NULL DEFAULT 0,
            state TEXT NOT NULL DEFAULT 'running', started_at REAL NOT NULL, ended_at REAL,
            fleet TEXT, max_concurrency INTEGER NOT NULL, cost_usd REAL, cost_cap REAL,
            asked INTEGER NOT NULL DEFAULT 0,
            stop_reason TEXT, settlement TEXT, round INTEGER, activity TEXT, result TEXT,
            branch TEXT, diffstat TEXT, warnings TEXT NOT NULL, digest TEXT NOT NULL,
            request TEXT NOT NULL, checkpoint TEXT
        )""",
        "CREATE INDEX runs_by_end ON runs (ended_at)",
        # Negative job numbers are a fleet's own checks, which status does not list among its jobs.
        """CREATE TABLE jobs (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, job INTEGER NOT NULL,
            agent TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'queued',
            changed INTEGER NOT NULL DEFAULT 0,
            exit_code INTEGER, stop_reason TEXT, settlement TEXT, resource_limit TEXT,
            error TEXT, advice TEXT,
            question TEXT, question_kind TEXT, question_id TEXT, output_bytes INTEGER,
            cost_usd REAL NOT NULL DEFAULT 0, iterations INTEGER NOT NULL DEFAULT 0,
            ends_monotonic REAL, branch TEXT, diffstat TEXT, cwd TEXT, task TEXT NOT NULL,
            PRIMARY KEY (run, job)
        )""",
        "CREATE INDEX jobs_by_state ON jobs (run, state, job, changed)",
        """CREATE TABLE worktrees (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, owner TEXT NOT NULL PRIMARY KEY,
            job INTEGER, open INTEGER NOT NULL, record TEXT NOT NULL
        )""",
        "CREATE INDEX worktrees_by_run ON worktrees (run, open)",
        """CREATE TABLE channel (
            seq INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
            at REAL NOT NULL, kind TEXT NOT NULL, sender TEXT NOT NULL, text TEXT NOT NULL
        )""",
        "CREATE INDEX channel_by_run ON channel (run)",
        """CREATE TABLE commands (
            id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
            server TEXT NOT NULL, command TEXT NOT NULL, reply TEXT
        )""",
    ),
    (
        # Why nothing in a live run can move: 'blocked' or 'serving'.
        "ALTER TABLE runs ADD COLUMN standstill TEXT",
        "ALTER TABLE jobs ADD COLUMN name TEXT",
        "ALTER TABLE jobs ADD COLUMN after TEXT",
        "ALTER TABLE jobs ADD COLUMN ready TEXT",
        "ALTER TABLE jobs ADD COLUMN terminal INTEGER",
        # A job's row holds its latest attempt.
        "ALTER TABLE jobs ADD COLUMN attempt INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE jobs ADD COLUMN asked_by TEXT",
        "ALTER TABLE jobs ADD COLUMN auto_approve INTEGER",
        "ALTER TABLE jobs ADD COLUMN started_at REAL",
        "ALTER TABLE jobs ADD COLUMN ready_at REAL",
        "ALTER TABLE jobs ADD COLUMN ended_at REAL",
        "ALTER TABLE jobs ADD COLUMN facts TEXT",
        # Equal for jobs that ended alike.
        "ALTER TABLE jobs ADD COLUMN likeness TEXT",
        """CREATE TABLE earlier_attempts (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, job INTEGER NOT NULL,
            attempt INTEGER NOT NULL, state TEXT NOT NULL, asked_by TEXT, auto_approve INTEGER,
            started_at REAL, ready_at REAL, ended_at REAL, exit_code INTEGER, stop_reason TEXT,
            settlement TEXT, output_bytes INTEGER, cost_usd REAL NOT NULL, facts TEXT,
            PRIMARY KEY (run, job, attempt)
        )""",
        """CREATE TABLE workspaces (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE, owner TEXT NOT NULL PRIMARY KEY,
            job INTEGER, open INTEGER NOT NULL, record TEXT NOT NULL
        )""",
        "CREATE INDEX workspaces_by_run ON workspaces (run, job)",
        "CREATE INDEX open_workspaces ON workspaces (run) WHERE open",
        "CREATE VIEW all_workspaces AS SELECT * FROM workspaces UNION ALL SELECT * FROM worktrees",
    ),
    (
        "DROP TABLE commands",
        "ALTER TABLE servers ADD COLUMN token TEXT NOT NULL DEFAULT ''",
        """UPDATE runs SET request = coalesce(json_extract(request, '$."needs a newer mur-mcp"'), request)""",
        "ALTER TABLE jobs ADD COLUMN started INTEGER NOT NULL DEFAULT 0",
        """UPDATE jobs SET started =
            coalesce(started_at, output_bytes, ends_monotonic) NOT NULL OR state IN ('running', 'blocked')""",
        "ALTER TABLE jobs ADD COLUMN error_code TEXT",
        "UPDATE jobs SET error_code = substr(error, 7, 9) WHERE error LIKE 'error[%'",
        "ALTER TABLE earlier_attempts ADD COLUMN iterations INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN environment TEXT",
        "ALTER TABLE jobs ADD COLUMN asking TEXT",
        "UPDATE jobs SET asking = json_object('kind', question_kind, 'text', question) WHERE question > ''",
        "ALTER TABLE jobs ADD COLUMN serving INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE jobs ADD COLUMN loopback TEXT",
        "ALTER TABLE jobs ADD COLUMN ports TEXT",
        "CREATE INDEX services_by_end ON jobs (ended_at) WHERE ready NOT NULL",
        # A set is the record `number` in `folder`, which is relative to the run's. Jobs may share one.
        """CREATE TABLE change_sets (
            id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
            folder TEXT NOT NULL, number INTEGER NOT NULL, project TEXT NOT NULL, in_place INTEGER NOT NULL,
            opened_at REAL NOT NULL, closed_at REAL, state TEXT, summary TEXT NOT NULL DEFAULT '{}',
            UNIQUE (run, folder, number)
        )""",
        "CREATE INDEX change_sets_by_project ON change_sets (project)",
        "CREATE INDEX change_sets_by_close ON change_sets (closed_at)",
        """CREATE TABLE makers (
            change_set INTEGER NOT NULL REFERENCES change_sets ON DELETE CASCADE,
            run INTEGER NOT NULL, job INTEGER, attempt INTEGER NOT NULL
        )""",
        "CREATE INDEX makers_by_job ON makers (run, job)",
        "CREATE INDEX makers_by_set ON makers (change_set)",
        """INSERT OR IGNORE INTO change_sets
            (run, folder, number, project, in_place, opened_at, closed_at, state, summary)
            SELECT run, coalesce(job, '.'), 1, coalesce(json_extract(record, '$.base.repository.top'), ''), 0,
                coalesce(jobs.started_at, runs.started_at),
                CASE WHEN NOT open THEN coalesce(jobs.ended_at, runs.ended_at, runs.started_at) END,
                'unknown',
                json_object('branch', coalesce(jobs.branch, runs.branch),
                    'diffstat', coalesce(jobs.diffstat, runs.diffstat))
            FROM all_workspaces JOIN runs ON key = run LEFT JOIN jobs USING (run, job) ORDER BY run, job""",
        """INSERT INTO makers SELECT id, change_sets.run, job, coalesce(max(1, attempt - (NOT started)), 1)
            FROM change_sets LEFT JOIN jobs ON jobs.run = change_sets.run AND CAST(job AS TEXT) = folder""",
        _migrate_files,
        "DROP VIEW all_workspaces",
        "DROP TABLE worktrees",
        "DROP TABLE workspaces",
    ),
)

VERSION = len(MIGRATIONS)


def upgrade(connection: sqlite3.Connection, version: int, home: Home) -> None:
    """Brings a store to this release's version, in one transaction, while no other process has it open."""
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    try:
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        _refuse_while_open(home.store)
        raise
    for step in MIGRATIONS[version:]:
        for statement in step:
            connection.execute(statement) if isinstance(statement, str) else statement(connection, home)
    connection.execute(f"PRAGMA user_version = {VERSION}")
    connection.commit()


def _refuse_while_open(store: Path) -> None:
    """A server of an older release would go on writing in the old form."""
    import psutil

    pids = [
        str(process.pid)
        for process in psutil.process_iter(["open_files"])
        if process.pid != os.getpid()
        and str(store) in (file.path for file in process.info["open_files"] or ())
    ]
    if pids:
        what = f"the store must be upgraded, but an older mur-mcp still has it open (pid {', '.join(pids)})"
        remedy = f"let its runs end, then restart its editor or run `kill {' '.join(pids)}`, and call again"
        raise MurError("E-STO-002", what, remedy, str(store))
