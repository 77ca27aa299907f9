"""The files that a job works on: copies, their changes, and bringing those back."""

from mur_mcp.workspace.applying import Applied
from mur_mcp.workspace.job_files import open_job_file
from mur_mcp.workspace.lifecycle import (
    apply_workspace,
    collect_copies,
    open_workspace,
    plan_workspace,
    require_isolable,
    save_workspace,
)
from mur_mcp.workspace.planted import watch_folder
from mur_mcp.workspace.worktree import Changes, Placement, Snapshot, Worktree, WorktreePlan

__all__ = [
    "Applied",
    "Changes",
    "Placement",
    "Snapshot",
    "Worktree",
    "WorktreePlan",
    "apply_workspace",
    "collect_copies",
    "open_job_file",
    "open_workspace",
    "plan_workspace",
    "require_isolable",
    "save_workspace",
    "watch_folder",
]
