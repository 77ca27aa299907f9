"""Telling a client that listens when the tools, the runs or a resource have changed.

Files and other processes change these too, so they are looked at in turn, and only while somebody listens.
"""

import os
from collections import Counter
from contextlib import suppress
from typing import Any

import anyio
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
    ToolsListChanged,
)
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, SubscriptionFilter
from pydantic import ValidationError

from mur_mcp.errors import MurError
from mur_mcp.mcp import resources
from mur_mcp.runs.supervisor import Supervisor

_LOOK_SECS = 0.5
_MOST_RESOURCES = 100


class ChangeWatcher:
    """Middleware that watches what each `subscriptions/listen` asks for, and publishes changes on `bus`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.bus = InMemorySubscriptionBus()
        self._supervisor = supervisor
        # Shared by all listeners, so that a change is published once.
        self._marks: dict[ServerEvent, int] = {}
        self._listeners: Counter[ServerEvent] = Counter()

    async def __call__(self, ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        if ctx.method != "subscriptions/listen":
            return await call_next(ctx)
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
            return (await resources.read(self._supervisor, event.uri)).content
        if isinstance(event, ResourcesListChanged):
            runs = (await self._supervisor.recent())["runs"]
            return tuple((run["run_id"], run["state"]) for run in runs)
        files = (catalog.home.config, *(entry.file for entry in catalog.capsule_entries().values()))
        return tuple((file, _changed_at(file)) for file in files)


def _changed_at(file: os.PathLike[str]) -> int | None:
    with suppress(OSError):
        return os.stat(file).st_ctime_ns
    return None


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
