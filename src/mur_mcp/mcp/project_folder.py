"""Suggesting the client's project when a job has failed for want of a `cwd`."""

import os
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import anyio
from mcp.shared.exceptions import MCPError
from mcp.types import ListRootsRequest, ListRootsResult

from mur_mcp.config.cwd import checked_cwd
from mur_mcp.errors import MurError
from mur_mcp.mcp.call import MODERN, Call
from mur_mcp.records.text import short_line
from mur_mcp.runs.replies.types import Status

_ROOTS_SECS = 1


async def empty_folder_hint(call: Call, status: Status) -> str | None:
    failed = [job["job"] for job in status["jobs"] if job["state"] == "failed" and "error" not in job]
    if not failed:
        return None
    store = call.supervisor.store
    run = store.run(status["run_id"])
    if store.request(run).cwd if run.fleet else all(job.cwd for job in store.jobs_numbered(run.key, failed)):
        return None
    folder = short_line(await _project_folder(call), 200)
    return f"it ran in an empty folder; if it needs the project, pass cwd{f'={folder}' if folder else ''}"


async def _project_folder(call: Call) -> str | None:
    """Clients declare it as a root, or start the server in it."""
    candidates = await _roots(call)
    with suppress(OSError):
        candidates.append(os.getcwd())
    catalog = call.supervisor.catalog()
    for candidate in candidates:
        with suppress(MurError):
            return str(checked_cwd(candidate, catalog.home, catalog.settings.roots))
    return None


async def _roots(call: Call) -> list[str]:
    """The newer protocol asks for them only by making the client repeat its call."""
    capabilities = call.context.client_capabilities
    if call.context.protocol_version != MODERN and capabilities and capabilities.roots:
        with suppress(MCPError, ValueError), anyio.move_on_after(_ROOTS_SECS):
            listed = await call.context.session.send_request(ListRootsRequest(), ListRootsResult)
            return [unquote(urlsplit(str(root.uri)).path) for root in listed.roots]
    return []
