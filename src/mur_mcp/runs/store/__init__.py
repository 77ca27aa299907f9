"""The SQLite store that all servers on one home share.

It owns every row and all SQL. `Store` reads, `RunWriter` changes one run, and both speak in the records here.
"""

from mur_mcp.runs.store.reader import Store
from mur_mcp.runs.store.records import UNFINISHED, AttemptRecord, JobRecord, Owner, RunRecord, job_folder
from mur_mcp.runs.store.writer import RunWriter

__all__ = [
    "UNFINISHED",
    "AttemptRecord",
    "JobRecord",
    "Owner",
    "RunRecord",
    "RunWriter",
    "Store",
    "job_folder",
]
