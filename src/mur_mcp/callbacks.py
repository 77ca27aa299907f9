"""Callbacks on the event loop: the one use of asyncio beneath anyio in this package.

anyio offers only tasks. One that waits for each message was measured at three times a callback's CPU, and one
that sleeps until it is cancelled at a tenth of all that a short job costs the server.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import anyio


@asynccontextmanager
async def watched_after(
    seconds: float, *watchers: Callable[[], Coroutine[Any, Any, None]]
) -> AsyncIterator[None]:
    """Runs the watchers beside the block once it has lasted that long, and until it ends."""
    started = False

    def start() -> None:
        nonlocal started
        started = True
        for watcher in watchers:
            group.start_soon(watcher)

    async with anyio.create_task_group() as group:
        timer = asyncio.get_running_loop().call_later(seconds, start)
        try:
            yield
        finally:
            timer.cancel()
        if started:
            group.cancel_scope.cancel()


class Readiness:
    """Watches one descriptor on the running loop."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._loop = descriptor, asyncio.get_running_loop()

    def while_readable(self, callback: Callable[[], object]) -> None:
        self._loop.add_reader(self._descriptor, callback)

    def while_writable(self, callback: Callable[[], object]) -> None:
        self._loop.add_writer(self._descriptor, callback)

    def stop_reading(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def stop_writing(self) -> None:
        self._loop.remove_writer(self._descriptor)
