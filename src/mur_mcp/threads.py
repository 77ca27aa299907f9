"""Handing results from our own threads to the event loop."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")


def _loop_caller() -> Callable[[Callable[[T], None], T], None]:
    """anyio's own way makes the thread wait for the loop, and the two then compete for the GIL."""
    loop: Any = anyio.lowlevel.current_token().native_token

    def call_soon(function: Callable[[T], None], value: T) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(function, value)

    return call_soon


class Inbox(Generic[T]):
    """Messages that any thread posts, for one task."""

    def __init__(self) -> None:
        self.messages: deque[T] = deque()
        self._arrived = anyio.Event()
        self._call_soon: Callable[[Callable[[T], None], T], None] = _loop_caller()

    def post(self, message: T) -> None:
        self._call_soon(self._deliver, message)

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
