"""Calling components from the event loop, which neither a compile nor a guest ever blocks."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import anyio

from mur_mcp.errors import MurError
from mur_mcp.event_loop import Inbox, Pending
from mur_mcp.wasm.call import CallDeadline, Export, GuestCall, GuestGrants, HostRequest, SharedMemory

if TYPE_CHECKING:
    from mur_mcp.wasm.guest import Compiler, Guest

MOST_GUESTS = 32
_MOST_COMPILES, _MOST_LOADED, _MOST_STUCK, _MOST_IDLE = 2, 32, 16, 2
_STOP_SECS, _EPOCH_SECS = 1, 0.01
# A guest may use 512 KiB of stack, and macOS gives a thread no more than that by default.
_STACK_BYTES = 16 << 20
_NICENESS = 10


class Outcome(NamedTuple):
    """What a thread's function returned or raised."""

    value: object = None
    error: Exception | None = None


_Work = tuple[Callable[[], object], Callable[[Outcome], object]]


class _Threads:
    """Daemon threads, because one that is stuck in a system call can never be joined.

    A few stay for the next call, since starting one takes as long as a small call.
    """

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[_Work]] = []

    def run(self, function: Callable[[], object], deliver: Callable[[Outcome], object]) -> None:
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = SimpleQueue()
            threading.stack_size(_STACK_BYTES)
            threading.Thread(target=self._serve, args=(inbox,), name="mur-wasm", daemon=True).start()
        inbox.put((function, deliver))

    def _serve(self, inbox: SimpleQueue[_Work]) -> None:
        if sys.platform == "linux":
            # Here priority belongs to the thread, so spinning guests give way to the event loop.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        while self._do(inbox, *inbox.get()):
            pass

    def _do(
        self, inbox: SimpleQueue[_Work], function: Callable[[], object], deliver: Callable[[Outcome], object]
    ) -> bool:
        """Returns whether the thread stays."""
        try:
            outcome = Outcome(function())
        except Exception as error:
            outcome = Outcome(error=error)
        if stays := len(self._idle) < _MOST_IDLE:
            self._idle.append(inbox)
        deliver(outcome)
        return stays


class Runtime:
    """A machine's components: it keeps them compiled, and runs each call in a thread of its own."""

    def __init__(self, cache: Path, shared: SharedMemory | None = None) -> None:
        self._cache, self._shared, self._threads = cache, shared, _Threads()
        self._compiler: Compiler | None = None
        self._starting, self._compiling = threading.Lock(), threading.Semaphore(_MOST_COMPILES)
        # Drivers wait minutes for their models, so they do not take the other guests' turns.
        self._slots, self._driver_slots = (anyio.Semaphore(MOST_GUESTS, fast_acquire=True) for _ in range(2))
        self._loaded: dict[tuple[Path, int, int], Pending[Outcome]] = {}
        # The inboxes of calls whose thread did not come back when it was stopped.
        self._stuck: list[Inbox[object]] = []

    async def call(self, export: Export, arguments: Sequence[Any], grants: GuestGrants, nested: bool) -> Any:
        """A `nested` call is made for a guest that waits for it, and uses its place under the cap."""
        path, name, role, function = export
        guest = await self._load(path, name)
        self._stuck = [inbox for inbox in self._stuck if not inbox.messages]
        if len(self._stuck) >= _MOST_STUCK:
            what = f"{_MOST_STUCK} guests are stuck in system calls"
            raise MurError("E-RUN-001", what, "restart the server")
        async with nullcontext() if nested else self._driver_slots if role == "driver" else self._slots:
            inbox: Inbox[object] = Inbox()
            call = GuestCall(name, grants, inbox.post, guest.new_epoch, self._shared)
            outcome, started, began = None, False, time.monotonic()
            try:
                with anyio.move_on_after(seconds := grants.limits.deadline_seconds):
                    # Closing the network is what ends a guest's blocking read, so it comes before the wait.
                    async with AsyncExitStack() as stack:
                        if guest.uses_http:
                            call.address = await stack.enter_async_context(grants.network())
                        self._threads.run(partial(guest.call, call, role, function, arguments), call.post)
                        started = True
                        stack.callback(call.stopped.set)
                        outcome = await _serve(call, inbox)
            finally:
                if started and not outcome:
                    await self._stop(call, inbox)
                grants.on_printed(bytes(call.printed))
        if not outcome:
            raise CallDeadline(name, seconds, began)
        if outcome.error:
            raise outcome.error
        return outcome.value

    async def _stop(self, call: GuestCall, inbox: Inbox[object]) -> None:
        with anyio.move_on_after(_STOP_SECS, shield=True):
            while True:
                call.stop()
                with anyio.move_on_after(_EPOCH_SECS):
                    if isinstance(await inbox.get(), Outcome):
                        return
        self._stuck.append(inbox)

    async def _load(self, path: Path, name: str) -> "Guest":
        try:
            found = os.stat(path)
        except OSError as error:
            raise MurError("E-RUN-004", f"cannot read {path}: {error.strerror}") from None
        key = (path, found.st_ctime_ns, found.st_size)
        if not (loading := self._loaded.pop(key, None)):
            loading = Pending()
            self._threads.run(partial(self._compile, path, name), loading.post)
        self._loaded[key] = loading
        if len(self._loaded) > _MOST_LOADED:
            del self._loaded[next(iter(self._loaded))]
        # Nothing interrupts a compile; a job that is stopped meanwhile leaves it to finish for the cache.
        outcome = await loading.get()
        if outcome.error:
            self._loaded.pop(key, None)
            raise outcome.error
        return cast("Guest", outcome.value)

    def _compile(self, path: Path, name: str) -> "Guest":
        with self._starting:
            from mur_mcp.wasm.guest import Compiler, Guest

            self._compiler = self._compiler or Compiler(self._cache)
        with self._compiling:
            return Guest(self._compiler, path, name)


async def _serve(call: GuestCall, inbox: Inbox[object]) -> Outcome:
    """Answers the guest's imports in the caller's own task, so that its deadline and cancel end them too."""
    while isinstance(message := await inbox.get(), HostRequest):
        if message.function not in call.grants.imports:
            what = f"{call.name} called {message.function}, which is not served in its role"
            raise MurError("E-RUN-002", what)
        call.answer(await call.grants.imports[message.function](*message.arguments))
    return cast(Outcome, message)
