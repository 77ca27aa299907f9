"""Tidying that any server does for all: saving work that its owner could not, and forgetting old runs."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mur_mcp.errors import MurError
from mur_mcp.job.machine import Machine
from mur_mcp.records.folder import remove_tree
from mur_mcp.runs.ownership.owners import remove_socket
from mur_mcp.runs.store import RunRecord, Store
from mur_mcp.runs.store.records import UNKNOWN, ChangeRecord
from mur_mcp.sandbox.home_upkeep import collect_homes
from mur_mcp.workspace.kept import collect_copies

# A server that is leaving settles its runs before their jobs have stopped writing.
_SETTLING_SECS = 1
_NOT_IN_THE_PROJECT = ("unapplied", "undone", "partly applied", "half done")


async def save_set(store: Store, machine: Machine, run: RunRecord, record: ChangeRecord) -> None:
    changes = await record.kept(machine).save()
    writer = store.writer(run)
    writer.changes_saved(str(record.folder.relative_to(run.folder)), changes)
    if warnings := [text for text in changes.warnings if text not in run.warnings]:
        writer.set_run(warnings=json.dumps([*warnings, *run.warnings]))
    await store.catch_up()


async def save_left_work(store: Store, machine: Machine, run: RunRecord) -> None:
    """Saves the changes that a run's owner did not live to save, or failed to."""
    for record in (each for each in store.change_sets(run.key) if each.open):
        still_writing = run.ended_at is None or time.time() - run.ended_at < _SETTLING_SECS
        if (still_writing and run.owner.liveness() != "dead") or store.run(run.id).attempt != run.attempt:
            return
        # One that cannot be saved stays open, and its files stay where they are.
        with suppress(MurError, OSError):
            await save_set(store, machine, run, record)


async def unapplied(store: Store, machine: Machine) -> list[tuple[ChangeRecord, int]]:
    """The work that exists only in a run's folder, with its size in bytes."""
    found = []
    for run in store.runs_with_changes_in((*_NOT_IN_THE_PROJECT, UNKNOWN)):
        for record in await _held(store, machine, run):
            with suppress(MurError):
                found.append((record, await record.kept(machine).size()))
    return found


async def _held(store: Store, machine: Machine, run: RunRecord) -> list[ChangeRecord]:
    """Less those whose work is all in a later attempt, or in a follower that was applied."""
    sets = [each for each in store.change_sets(run.key) if each.state != "discarded"]
    held = [each for each in sets if each.state == "half done"]
    for record in {each.job: each for each in sets if not each.in_place}.values():
        if record.state in _NOT_IN_THE_PROJECT and record.state != "half done":
            applied = [
                each
                for each in store.project_changes(record.project, "applied", limit=200)
                if not each.in_place
            ]
            if not await machine.in_thread(_is_part_of, machine, record, applied):
                held.append(record)
    return held


def _is_part_of(machine: Machine, record: ChangeRecord, others: Sequence[ChangeRecord]) -> bool:
    with suppress(MurError):
        return any(
            each.id > record.id and each.kept(machine).includes(record.kept(machine)) for each in others
        )
    return False


async def collect(store: Store, machine: Machine, keep: float) -> int:
    """Removes runs that ended, or whose owner died, more than `keep` seconds ago. Returns how many.

    A run with work that is unapplied, or cannot be saved, is spared, since its folder holds the only copy.
    """
    for run in store.runs_with_unsaved_work():
        await save_left_work(store, machine, run)
    cutoff, removed = time.time() - keep, 0
    for run in store.runs_quiet_since(cutoff):
        if not (run.live or holds_unsaved_work(store, run) or await _held(store, machine, run)):
            removed += await _remove(store, machine, run)
    folders = list(store.home.runs.iterdir())
    await machine.in_thread(_remove_strays, folders, store.run_folders(), min(cutoff, time.time() - 3600))
    for owner in store.owners():
        if owner.liveness() == "dead":
            remove_socket(Path(owner.socket))
            store.roster.forget_if_idle(owner)
    await collect_copies(machine)
    await machine.in_thread(collect_homes, store.home.root, keep, machine.settings.project_home_max_bytes)
    return removed


def holds_unsaved_work(store: Store, run: RunRecord) -> bool:
    """What a job left on a cluster's node is not in the run's folder."""
    return any(
        (each.folder / "changes").exists()
        for each in store.change_sets(run.key)
        if each.open and not each.in_place
    )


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
