"""Calling components from the event loop, which neither a compile nor a guest ever blocks."""

import asyncio
import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import anyio

from mur_mcp.errors import MurError
from mur_mcp.wasm.call import Call, CallDeadline, Grants, HostRequest, SharedMemory
from mur_mcp.wasm.interfaces import Role
from mur_mcp.wasm.workers import Outcome, Workers

if TYPE_CHECKING:
    from mur_mcp.wasm.guest import Compiler, Guest

MOST_GUESTS = 32
_MOST_COMPILES, _MOST_LOADED, _MOST_STUCK = 2, 32, 16
_STOP_SECS, _EPOCH_SECS = 1, 0.01


class Runtime:
    """Loads components, and runs their calls in threads of its own."""

    def __init__(self, cache: Path, shared: SharedMemory | None = None) -> None:
        self._cache, self._shared = cache, shared
        self._compiler: Compiler | None = None
        self._starting, self._compiling = threading.Lock(), threading.Semaphore(_MOST_COMPILES)
        self._workers, self._slots = Workers(), asyncio.Semaphore(MOST_GUESTS)
        self._loaded: dict[tuple[Path, int, int], asyncio.Future[Outcome]] = {}
        # The inboxes of calls whose thread did not come back when it was stopped.
        self._stuck: list[asyncio.Queue[object]] = []

    async def call(
        self,
        path: Path,
        name: str,
        role: Role,
        function: str,
        arguments: Sequence[Any],
        grants: Grants,
        *,
        nested: bool = False,
    ) -> Any:
        """A `nested` call is made for a guest that waits for it, and uses its place under the cap."""
        guest, loop = await self._load(path, name), asyncio.get_running_loop()
        self._stuck = [inbox for inbox in self._stuck if inbox.empty()]
        if len(self._stuck) >= _MOST_STUCK:
            raise MurError(
                "E-RUN-001", f"{_MOST_STUCK} guests are stuck in system calls", "restart the server"
            )
        async with nullcontext() if nested else self._slots:
            inbox: asyncio.Queue[object] = asyncio.Queue()
            call = Call(
                name,
                grants,
                lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message),
                guest.new_epoch,
                self._shared,
            )
            self._workers.run(partial(guest.call, call, role, function, arguments), call.post)
            outcome = None
            try:
                with anyio.move_on_after(grants.limits.deadline_seconds):
                    outcome = await _serve(call, inbox)
            finally:
                if not outcome:
                    await self._stop(call, inbox)
                grants.on_printed(bytes(call.printed))
        if not outcome:
            what = (
                f"{name} hit its limit: deadline_seconds is {grants.limits.deadline_seconds:g}, "
                "and it had not returned"
            )
            raise CallDeadline("E-RUN-001", what, "raise capabilities.limits.deadline_seconds")
        if outcome.error:
            raise outcome.error
        return outcome.value

    async def _stop(self, call: Call, inbox: asyncio.Queue[object]) -> None:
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
        key, loop = (path, found.st_ctime_ns, found.st_size), asyncio.get_running_loop()
        if not (loading := self._loaded.pop(key, None)):
            loading = loop.create_future()
            self._workers.run(
                partial(self._compile, path, name),
                lambda outcome: loop.call_soon_threadsafe(loading.set_result, outcome),
            )
        self._loaded[key] = loading
        if len(self._loaded) > _MOST_LOADED:
            del self._loaded[next(iter(self._loaded))]
        # Nothing interrupts a compile; a job that is stopped meanwhile leaves it to finish for the cache.
        outcome = await asyncio.shield(loading)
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


async def _serve(call: Call, inbox: asyncio.Queue[object]) -> Outcome:
    """Answers the guest's imports in the caller's own task, so that its deadline and cancel end them too."""
    while isinstance(message := await inbox.get(), HostRequest):
        if message.function not in call.grants.imports:
            raise MurError(
                "E-RUN-002", f"{call.name} called {message.function}, which is not served in its role"
            )
        call.answer(await call.grants.imports[message.function](*message.arguments))
    return cast(Outcome, message)
