"""Runs, logs and traces as resources."""

import json
import os
import re

from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.types import Resource, ResourceTemplate

from mur_mcp.errors import MurError, quoted
from mur_mcp.records.logs import shown
from mur_mcp.runs.logs import Log
from mur_mcp.runs.supervisor import Supervisor

_LOG_BYTES = 256 * 1024
_JSON, _TEXT = "application/json", "text/plain"
_URI = re.compile(r"mur://runs(?:/([^/]+)(?:/(?:jobs/(-?[0-9]{1,9})/)?(output|trace|diff|channel))?)?")

TEMPLATES = [
    ResourceTemplate(
        uri_template=f"mur://runs/{{run_id}}{path}", name=name, description=description, mime_type=kind
    )
    for path, name, description, kind in (
        ("", "run", "A run's status", _JSON),
        ("/jobs/{job}/output", "output", "A job's output", _TEXT),
        ("/jobs/{job}/trace", "trace", "A job's trace, one JSON event on each line", _TEXT),
        ("/jobs/{job}/diff", "diff", "What a job changed in its copy", _TEXT),
        ("/channel", "channel", "A fleet's delegations, messages and results", _TEXT),
    )
]


async def listed(supervisor: Supervisor) -> list[Resource]:
    runs = [
        Resource(
            uri=f"mur://runs/{run['run_id']}", name=run["run_id"], description=run["state"], mime_type=_JSON
        )
        for run in (await supervisor.recent())["runs"]
    ]
    return [Resource(uri="mur://runs", name="runs", description="Recent runs", mime_type=_JSON), *runs]


async def read(supervisor: Supervisor, uri: str) -> ReadResourceContents:
    if not (match := _URI.fullmatch(uri)):
        raise MurError("E-ARG-002", f"no resource {quoted(uri)}", "see resources/templates/list")
    run_id, job, what = match.groups()
    if not what:
        return ReadResourceContents(
            json.dumps(await (supervisor.status(run_id) if run_id else supervisor.recent())), _JSON
        )
    log = await Log.find(supervisor.store, run_id, int(job) if job else None, what)  # type: ignore[arg-type]
    with log.open() as file:
        skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = shown(file.read(_LOG_BYTES))
    if skipped:
        text = f"[mur-mcp: {skipped} earlier bytes left out; mur_job_output reads them]\n{text}"
    if what == "output" and "settlement" in log.facts:
        text += f"\n{log.facts['settlement']}"
    return ReadResourceContents(text, _TEXT)
