"""A workspace's life: planned, opened, saved and applied."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar, TypeVarTuple

from mur_mcp.errors import MurError
from mur_mcp.session.records.folder import JobFolder
from mur_mcp.session.workspace.git import Repository
from mur_mcp.session.workspace.worktree import Changes, Snapshot, Worktree, WorktreePlan

T = TypeVar("T")
Args = TypeVarTuple("Args")


class WorkspaceMachine(Protocol):
    """What workspaces need of the machine that they are on."""

    async def in_thread(self, function: Callable[[*Args], T], *args: *Args) -> T: ...


@dataclass(frozen=True)
class Applied:
    """What an apply did to the user's folder."""

    files: tuple[str, ...]
    unchanged: int
    warnings: tuple[str, ...]


def _not_yet(what: str) -> MurError:
    return MurError("E-GIT-001", f"{what} is not available yet", "use isolation 'worktree' and its branch")


async def require_isolable(machine: WorkspaceMachine, cwd: Path, branch: bool) -> None:
    if not branch:
        raise _not_yet("isolation 'copy'")
    await machine.in_thread(Repository.around, cwd)


async def plan_workspace(machine: WorkspaceMachine, plan: WorktreePlan, cwd: Path, owner: Path) -> Worktree:
    assert plan.branch
    return Worktree(plan.base or await machine.in_thread(Snapshot.take, cwd, owner), plan.branch, owner)


async def open_workspace(machine: WorkspaceMachine, worktree: Worktree, cwd: Path) -> None:
    await machine.in_thread(worktree.open, cwd)


async def save_workspace(machine: WorkspaceMachine, worktree: Worktree) -> Changes:
    return await machine.in_thread(worktree.save)


async def apply_workspace(machine: WorkspaceMachine, worktree: Worktree) -> Applied:
    raise _not_yet("apply")


async def collect_copies(machine: WorkspaceMachine) -> None:
    """Removes what only forgotten runs needed."""


def open_job_file(
    name: str, folder: JobFolder, worktree: Worktree | None, tmp_layer: Path | None
) -> BinaryIO:
    raise _not_yet("reading a job's file")
