"""The folder that a fleet's members share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from mur_mcp.errors import MurError
from mur_mcp.runs import upkeep
from mur_mcp.runs.scheduling.live_run import LiveRun
from mur_mcp.runs.store.reader import Store
from mur_mcp.session.machine import Machine
from mur_mcp.session.records.folder import JobFolder
from mur_mcp.session.workspace.worktree import Snapshot, Worktree


@asynccontextmanager
async def workspace(
    run: LiveRun, store: Store, machine: Machine
) -> AsyncIterator[tuple[Path, Worktree | None]]:
    request, folder = run.plan.request, JobFolder(run.folder)
    folder.create()
    if run.launcher:
        assert request.cwd
        yield Path(request.cwd), run.launcher.worktree
        return
    cwd = run.plan.cwds[request.cwd] if request.cwd else folder.work
    if request.isolation == "none":
        yield cwd, None
        return
    if earlier := upkeep.worktrees(store, run.ledger.key):
        worktree = earlier[0][1]
    else:
        worktree = Worktree(
            await machine.in_thread(Snapshot.take, cwd, run.folder), run.branch("fleet"), run.folder
        )
    run.ledger.worktree_opened(None, worktree)
    await store.db.flush()
    await machine.in_thread(worktree.open, cwd)
    try:
        yield worktree.counterpart(cwd), worktree
    finally:
        await anyio.lowlevel.checkpoint()  # a server that is leaving has no time; the next one saves it
        try:
            run.ledger.worktree_saved(None, await machine.in_thread(worktree.save))
        except MurError as error:
            run.warn(f"{error} (the changes are still in {worktree.root})")
