"""The folder that a fleet's members share."""

from pathlib import Path

from mur_mcp.job.machine import Machine
from mur_mcp.records.folder import JobFolder
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.scheduling.attempt import RunningJob, RunReporter
from mur_mcp.runs.store import Store
from mur_mcp.runs.store.records import shared_tmp
from mur_mcp.workspace import Worktree, WorktreePlan, open_workspace, plan_workspace, save_workspace


class SharedFolder:
    """Where a fleet works: the caller's folder, a copy of it, an empty one, or its launcher's."""

    def __init__(self, plan: Plan, reporter: RunReporter, launcher: RunningJob | None) -> None:
        request, self._reporter = plan.request, reporter
        self._isolation, self._opened = request.isolation, False
        self.is_callers = bool(plan.cwds) and request.isolation == "none"
        self.cwd = plan.cwds[request.cwd] if plan.cwds and request.cwd else JobFolder(reporter.folder).work
        self.worktree: Worktree | None = None
        self.tmp: Path | None = shared_tmp(reporter.folder)
        self.git_folders = plan.git_folders.get(self.cwd, ())
        if launcher and request.cwd:
            self.git_folders = launcher.spec.git_folders
            self.cwd, self.worktree, self.tmp = Path(request.cwd), launcher.worktree, launcher.spec.shared_tmp

    @property
    def on_host(self) -> Path:
        """Where the server finds its files."""
        return self.worktree.root if self.worktree else self.cwd

    async def open(self, store: Store, machine: Machine) -> None:
        reporter = self._reporter
        JobFolder(reporter.folder).create()
        if self._isolation != "none":
            earlier = store.workspace(reporter.writer.key, None)
            branch = reporter.branch("fleet") if self._isolation == "worktree" else None
            plan = WorktreePlan(reporter.folder.name, branch, earlier.worktree.base if earlier else None)
            self.worktree = await plan_workspace(machine, plan, self.cwd, reporter.folder)
            reporter.writer.workspace_opened(None, self.worktree)
            self._opened = True
            await reporter.writer.flush()
            await open_workspace(machine, self.worktree, self.cwd)

    async def save(self, machine: Machine) -> None:
        if self._opened and self.worktree:
            changes = await save_workspace(machine, self.worktree)
            self._reporter.writer.workspace_saved(None, changes)
            for text in changes.warnings:
                self._reporter.warn(text)
