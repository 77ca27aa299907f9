"""Tidying that any server does for all: saving a dead owner's worktrees, and forgetting old runs."""

import sqlite3
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from mur_mcp.errors import MurError
from mur_mcp.runs.ownership.liveness import Owner
from mur_mcp.runs.ownership.notifier import remove_socket
from mur_mcp.runs.store.reader import RunRecord, Store
from mur_mcp.runs.store.writer import Ledger, worktree_codec
from mur_mcp.session.machine import Machine
from mur_mcp.session.records.folder import remove_tree
from mur_mcp.session.workspace.worktree import Worktree


def worktrees(store: Store, key: int, *, only_open: bool = False) -> list[tuple[int | None, Worktree]]:
    """A run's worktrees by job; a fleet's has none."""
    rows = store.db.rows("SELECT job, record FROM worktrees WHERE run = ? AND open >= ?", key, only_open)
    return [(job, worktree_codec().validate_json(record)) for job, record in rows]


async def rescue_worktrees(store: Store, machine: Machine, run: RunRecord) -> None:
    """Puts on their branches the changes that a run's owner did not live to save."""
    for job, worktree in worktrees(store, run.key, only_open=True):
        if run.owner.liveness() != "dead" or store.run(run.id).attempt != run.attempt:
            return
        # One that cannot be saved stays open, and its files stay where they are.
        with suppress(MurError, OSError):
            Ledger.of(store.db, run).worktree_saved(job, await machine.in_thread(worktree.save))
            await store.db.catch_up()


async def collect(store: Store, machine: Machine, keep: float) -> int:
    """Removes runs that ended, or whose owner died, more than `keep` seconds ago. Returns how many."""
    for run in store.runs("WHERE key IN (SELECT run FROM worktrees WHERE open)"):
        await rescue_worktrees(store, machine, run)
    cutoff, removed = time.time() - keep, 0
    for run in store.runs("WHERE ended_at < ?1 OR (ended_at IS NULL AND beat_wall < ?1)", cutoff):
        if not run.live and await store.db.write(partial(_forget, run)):
            await machine.in_thread(remove_tree, run.folder)
            removed += 1
    known = {row[0] for row in store.db.rows("SELECT folder FROM runs")}
    await machine.in_thread(_remove_strays, store.home.runs, known, min(cutoff, time.time() - 3600))
    for owner in (Owner(*row) for row in store.db.rows("SELECT * FROM servers")):
        if owner.liveness() == "dead":
            remove_socket(Path(owner.bell))
            if not store.db.rows("SELECT 1 FROM runs WHERE server = ? LIMIT 1", owner.id):
                store.db.post("DELETE FROM servers WHERE id = ?", [owner.id])
    return removed


def _forget(run: RunRecord, connection: sqlite3.Connection) -> bool:
    return (
        connection.execute("DELETE FROM runs WHERE key = ? AND attempt = ?", (run.key, run.attempt)).rowcount
        > 0
    )


def _remove_strays(runs: Path, known: set[str], cutoff: float) -> None:
    """Folders whose run was forgotten by a server that died before it removed them."""
    for folder in runs.iterdir():
        with suppress(FileNotFoundError):
            if folder.name not in known and folder.stat().st_mtime < cutoff:
                remove_tree(folder)
