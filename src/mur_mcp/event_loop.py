"""The event loop's edges: callbacks on it, work sent to a thread, and results that threads post to it.

These use asyncio, since anyio offers only tasks. One that waits for each message was measured at three
times a callback's CPU, and one that sleeps until it is cancelled at a tenth of all that a short job costs the
server.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def in_own_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Not in a pool, which a few slow folders could fill."""
    return await anyio.to_thread.run_sync(function, *args, limiter=anyio.CapacityLimiter(1))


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


class DescriptorWatch:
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


class Inbox(Generic[T]):
    """Messages that any thread posts, for one task."""

    def __init__(self) -> None:
        self.messages: deque[T] = deque()
        self._arrived, self._loop = anyio.Event(), asyncio.get_running_loop()

    def post(self, message: T) -> None:
        # anyio's own way makes the thread wait for the loop, and the two then compete for the GIL.
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._deliver, message)

    async def get(self) -> T:
        while not self.messages:
            await self._arrived.wait()
            self._arrived = anyio.Event()
        return self.messages.popleft()

    def _deliver(self, message: T) -> None:
        self.messages.append(message)
        self._arrived.set()


class Pending(Inbox[T]):
    """One result that a thread will post, for any number of tasks."""

    async def get(self) -> T:
        if not self.messages:
            await self._arrived.wait()
        return self.messages[0]
