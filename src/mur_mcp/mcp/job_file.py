"""A file that a job made, as a reply: a page of text, an image, or where a binary file lies."""

import os
from typing import BinaryIO, cast

import anyio
import psutil

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.records.text import short_line
from mur_mcp.runs import job_files
from mur_mcp.runs.logs import Query, queried_page
from mur_mcp.runs.replies.types import LogFacts, LogPage
from mur_mcp.runs.store import Store

# Model providers take 5 MB, in base64.
_IMAGE_BYTES = 3_750_000
# The kinds that models can see, by how their files start.
_IMAGES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


async def open_file(store: Store, query: Query, name: str) -> tuple[BinaryIO, LogFacts]:
    await store.catch_up()
    job = store.job(run := store.run(query.run_id), query.job or 0)
    if query.attempt not in (None, job.attempt):
        raise MurError("E-ARG-001", "only the latest attempt's files are kept", "leave `attempt` out")
    file = await anyio.to_thread.run_sync(job_files.open_file(store, run, job, name))
    return file, {"run_id": run.id, "job": job.job, "file": short_line(name, 300) or "", "state": job.state}


def is_binary(file: BinaryIO) -> bool:
    """As git decides it."""
    return b"\0" in os.pread(file.fileno(), 8000, 0)


async def read_file(store: Store, query: Query, name: str) -> tuple[LogPage, bytes | None, str]:
    """With an image's bytes and media type."""
    file, facts = await open_file(store, query, name)
    with file:
        return await anyio.to_thread.run_sync(_present, file, facts, query)


def _present(file: BinaryIO, facts: LogFacts, query: Query) -> tuple[LogPage, bytes | None, str]:
    head, size = os.pread(file.fileno(), 12, 0), os.fstat(file.fileno()).st_size
    kind = next((kind for start, kind in _IMAGES.items() if head.startswith(start)), None)
    kind = "webp" if head[:4] + head[8:] == b"RIFFWEBP" else kind
    if not kind and not is_binary(file):
        return queried_page(file, facts, query), None, ""
    page = cast(LogPage, {**facts, "text": "", "total_bytes": size})
    if kind and size <= _IMAGE_BYTES:
        return {**page, "note": f"a {kind} image"}, file.read(size), f"image/{kind}"
    if kind:
        what = f"the image is larger than {format_size(_IMAGE_BYTES)}"
        raise MurError("E-ARG-005", what, "have a job make a smaller one")
    path = next(each.path for each in psutil.Process().open_files() if each.fd == file.fileno())
    return (
        {**page, "path": short_line(path, 1000) or "", "note": "a binary file, which is not shown"},
        None,
        "",
    )
