"""Tidying that any server does for all: saving work that its owner could not, and forgetting old runs."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.records.folder import remove_tree
from mur_mcp.runs.ownership.owners import remove_socket
from mur_mcp.runs.store import RunRecord, Store
from mur_mcp.workspace.kept import collect_copies

# A server that is leaving settles its runs before their jobs have stopped writing.
_SETTLING_SECS = 1


async def save_left_work(store: Store, machine: Machine, run: RunRecord) -> None:
    """Saves the changes that a run's owner did not live to save, or failed to."""
    for record in store.change_sets(run, only_open=True):
        still_writing = run.ended_at is None or time.time() - run.ended_at < _SETTLING_SECS
        if (still_writing and run.owner.liveness() != "dead") or store.run(run.id).attempt != run.attempt:
            return
        # One that cannot be saved stays open, and its files stay where they are.
        with suppress(MurError, OSError):
            store.writer(run).changes_saved(record.job, await record.kept(machine).save())
            await store.catch_up()


async def collect(store: Store, machine: Machine, keep: float) -> int:
    """Removes runs that ended, or whose owner died, more than `keep` seconds ago. Returns how many.

    A run with work that cannot be saved is spared, since its folder holds the only copy.
    """
    for run in store.runs_with_unsaved_work():
        await save_left_work(store, machine, run)
    cutoff, removed = time.time() - keep, 0
    for run in store.runs_quiet_since(cutoff):
        if not run.live and not holds_unsaved_work(store, run):
            removed += await _remove(store, machine, run)
    folders = list(store.home.runs.iterdir())
    await machine.in_thread(_remove_strays, folders, store.run_folders(), min(cutoff, time.time() - 3600))
    for owner in store.owners():
        if owner.liveness() == "dead":
            remove_socket(Path(owner.socket))
            store.roster.forget_if_idle(owner)
    await collect_copies(machine)
    return removed


def holds_unsaved_work(store: Store, run: RunRecord) -> bool:
    """What a job left on a cluster's node is not in the run's folder."""
    return any((each.folder / "changes").exists() for each in store.change_sets(run, only_open=True))


async def _remove(store: Store, machine: Machine, run: RunRecord) -> bool:
    try:
        forgotten = await store.roster.forget(run)
    except MurError as error:
        if error.code != "E-STO-004":
            raise
        # That failure gave up the store's reserve, which on a full disk makes room for this write.
        forgotten = await store.roster.forget(run)
    if forgotten:
        await machine.in_thread(remove_tree, run.folder)
    return forgotten


def _remove_strays(folders: Sequence[Path], known: set[str], cutoff: float) -> None:
    """Folders whose run was forgotten by a server that died before it removed them."""
    for folder in folders:
        with suppress(FileNotFoundError):
            if folder.name not in known and folder.stat().st_mtime < cutoff:
                remove_tree(folder)
