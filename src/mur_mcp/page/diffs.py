"""The files in a diff: where each one's patch lies, and what it adds and removes."""

import hashlib
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mur_mcp.page import views
from mur_mcp.page.shapes import ChangesAnswer, CompareAnswer, Count, FilePatch
from mur_mcp.records.logs import blocks, lines_of, open_record
from mur_mcp.records.text import inert
from mur_mcp.runs.logs import Log
from mur_mcp.runs.supervisor import Supervisor

_MOST_FILES = 500
_COMPARED_AT_FIRST, _MOST_COMPARED = 4, 8
_HEADER = re.compile(rb'diff --git (?:a/(.*) b/\1|.* "?b/(.*?)"?)\n')


async def compare(
    supervisor: Supervisor, run: str, jobs: Annotated[list[Count], Field(max_length=_MOST_COMPARED)]
) -> CompareAnswer:
    """What these isolated jobs changed, or else the first few."""
    record = supervisor.store.run(run)
    isolated = supervisor.store.jobs_with_changes(record.key, views.JOBS_PER_PAGE)
    chosen = [supervisor.store.job(record, number) for number in jobs] or isolated[:_COMPARED_AT_FIRST]
    return {
        **views.circumstances(supervisor),
        "run": views.run_details(supervisor, record),
        "jobs": views.job_rows(supervisor, record, chosen),
        "choices": [views.job_name(job) for job in isolated],
        "most": _MOST_COMPARED,
        "changes": [await list_changes(supervisor, run, "diff", job.job) for job in chosen],
    }


async def list_changes(
    supervisor: Supervisor,
    run: str,
    what: Literal["diff"],
    job: int | None = None,
    attempt: Count | None = None,
) -> ChangesAnswer:
    log = Log(supervisor.store, supervisor.store.run(run), job, what, attempt)
    if not log.size():
        return {"files": [], "more": False}
    return await supervisor.machine.in_thread(_changed_files, log.path, log.stamp())


@lru_cache(maxsize=16)
def _changed_files(diff: Path, _stamp: str) -> ChangesAnswer:
    patches: list[FilePatch] = []
    digest, in_hunks = hashlib.sha256(), False
    with open_record(diff) as file:
        for line in (line for _, data in blocks(file) for line in lines_of(data)):
            if header := _HEADER.fullmatch(line):
                if len(patches) == _MOST_FILES:
                    return {"files": patches, "more": True}
                path, start = _path(header[1] or header[2]), patches[-1]["end"] if patches else 0
                patches.append(FilePatch(path=path, start=start, end=start, added=0, removed=0, digest=""))
                digest, in_hunks = hashlib.sha256(), False
            if patches:
                patch, in_hunks = patches[-1], in_hunks or line.startswith(b"@@")
                digest.update(line)
                patch["end"], patch["digest"] = patch["end"] + len(line), digest.hexdigest()[:16]
                patch["added"] += in_hunks and line.startswith(b"+")
                patch["removed"] += in_hunks and line.startswith(b"-")
    return {"files": patches, "more": False}


def _path(quoted: bytes) -> str:
    """Git writes unusual bytes as C does."""
    plain = quoted.decode("unicode_escape", "replace").encode("latin-1", "replace")
    return inert(plain.decode(errors="replace"))
