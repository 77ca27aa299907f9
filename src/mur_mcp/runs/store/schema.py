"""The store's tables. A release that changes them appends a step here and never edits an earlier one."""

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
    # A server of version 1 may still be running on the store, so this step only adds. That server writes
    # `servers` and `worktrees` by position, and saves whatever it finds in `worktrees`.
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
)

VERSION = len(MIGRATIONS)
