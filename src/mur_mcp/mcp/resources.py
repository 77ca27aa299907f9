"""Runs, logs and traces as resources, and telling a client that listens when they or the tools have changed.

Files and other processes change these too, so they are polled, and only while somebody listens.
"""

import json
import os
import re
from collections import Counter
from typing import Any, cast

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
    ToolsListChanged,
)
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, Resource, ResourceTemplate, SubscriptionFilter
from pydantic import ValidationError

from mur_mcp.errors import MurError, quoted
from mur_mcp.records.logs import shown
from mur_mcp.runs.logs import Log, Query, What, renderer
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
        ("/jobs/{job}/diff", "diff", "What a job changed", _TEXT),
        ("/channel", "channel", "A fleet's delegations, messages and results", _TEXT),
    )
]


async def listed(supervisor: Supervisor) -> list[Resource]:
    runs = [(f"/{run['run_id']}", run["run_id"], run["state"]) for run in (await supervisor.recent())["runs"]]
    return [
        Resource(uri=f"mur://runs{path}", name=name, description=description, mime_type=_JSON)
        for path, name, description in (("", "runs", "Recent runs"), *runs)
    ]


async def read(supervisor: Supervisor, uri: str) -> ReadResourceContents:
    if not (match := _URI.fullmatch(uri)):
        raise MurError("E-ARG-002", f"no resource {quoted(uri)}", "see resources/templates/list")
    run_id, job, what = match.groups()
    if not what:
        view = await (supervisor.status(run_id) if run_id else supervisor.recent())
        return ReadResourceContents(json.dumps(view), _JSON)
    log = await Log.find(supervisor.store, Query(run_id, int(job) if job else None, cast(What, what)))
    with log.open() as file:
        skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = shown(file.read(_LOG_BYTES), renderer(cast(What, what)))
    if skipped:
        text = f"[mur-mcp: {skipped} earlier bytes left out; mur_job_output reads them]\n{text}"
    if what == "output" and "settlement" in log.facts:
        text += f"\n{log.facts['settlement']}"
    return ReadResourceContents(text, _TEXT)


_LOOK_SECS = 0.5
_MOST_RESOURCES = 100


class ChangeWatcher:
    """Watches what each `subscriptions/listen` asks for, and publishes changes on `bus`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.bus = InMemorySubscriptionBus()
        self._supervisor = supervisor
        # Shared by all listeners, so that a change is published once.
        self._marks: dict[ServerEvent, int] = {}
        self._listeners: Counter[ServerEvent] = Counter()

    async def listen(self, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        events = _wanted((ctx.params or {}).get("notifications"))
        self._listeners.update(events)
        try:
            await self._publish_changes(events)
            async with anyio.create_task_group() as watching:
                watching.start_soon(self._watch, events)
                result = await call_next(ctx)
                watching.cancel_scope.cancel()
        except* MCPError as refusals:
            raise refusals.exceptions[0] from None
        finally:
            self._listeners -= Counter(events)
            self._marks = {event: mark for event, mark in self._marks.items() if event in self._listeners}
        return result

    async def _watch(self, events: list[ServerEvent]) -> None:
        while True:
            await anyio.sleep(_LOOK_SECS)
            await self._publish_changes(events)

    async def _publish_changes(self, events: list[ServerEvent]) -> None:
        for event in events:
            try:
                mark = hash(await self._state_of(event))
            except (MurError, OSError):
                mark = 0
            if self._marks.setdefault(event, mark) != mark:
                self._marks[event] = mark
                await self.bus.publish(event)

    async def _state_of(self, event: ServerEvent) -> object:
        catalog = self._supervisor.catalog()
        if isinstance(event, ResourceUpdated):
            return (await read(self._supervisor, event.uri)).content
        if isinstance(event, ResourcesListChanged):
            runs = (await self._supervisor.recent())["runs"]
            return tuple((run["run_id"], run["state"]) for run in runs)
        files = (catalog.home.config, *(entry.file for entry in catalog.capsule_entries().values()))
        return tuple((file, file.exists() and file.stat().st_ctime_ns) for file in files)


def _wanted(notifications: object) -> list[ServerEvent]:
    try:
        asked = SubscriptionFilter.model_validate(notifications)
    except ValidationError:
        return []  # the SDK's handler refuses it
    uris = list(dict.fromkeys(asked.resource_subscriptions or ()))
    if len(uris) > _MOST_RESOURCES:
        raise MCPError(INVALID_PARAMS, f"one subscription may name at most {_MOST_RESOURCES} resources")
    events: list[ServerEvent] = [ResourceUpdated(uri=uri) for uri in uris]
    events += [ToolsListChanged()] if asked.tools_list_changed else []
    return events + ([ResourcesListChanged()] if asked.resources_list_changed else [])
