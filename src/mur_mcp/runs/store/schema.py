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
        # Negative job numbers are a fleet's own checks, which status does not list.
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
)

VERSION = len(MIGRATIONS)
