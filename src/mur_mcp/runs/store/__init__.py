"""The SQLite store that all servers share: all SQL, and the migrations."""

from mur_mcp.runs.store.reader import Store
from mur_mcp.runs.store.records import (
    UNFINISHED,
    AttemptRecord,
    ChannelEvent,
    Facts,
    JobRecord,
    Owner,
    RunRecord,
    WorkspaceRecord,
    job_folder,
    shared_tmp,
)
from mur_mcp.runs.store.writer import RunWriter

__all__ = [
    "UNFINISHED",
    "AttemptRecord",
    "ChannelEvent",
    "Facts",
    "JobRecord",
    "Owner",
    "RunRecord",
    "RunWriter",
    "Store",
    "WorkspaceRecord",
    "job_folder",
    "shared_tmp",
]
