"""Waking whoever waits on a run, in this process or another.

The socket carries no commands, which go through the store. A caller sends a run's key; the owner then
looks at its command table, and sends a byte whenever that run is worth another look.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import SocketStream, TaskStatus

from mur_mcp.config.home import Home

# The longest path that a Unix socket may have on every platform.
_PATH_BYTES = 103
_ELSEWHERE = "mur-bell-"
_GONE = (OSError, anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Listener:
    """One waiter's end of a run's notifications."""

    def __init__(self) -> None:
        self._woken = anyio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def wait(self) -> None:
        """Returns at once if it was woken since the last wait."""
        await self._woken.wait()
        self._woken = anyio.Event()


def remove_socket(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.parent.name.startswith(_ELSEWHERE):
        with suppress(OSError):
            path.parent.rmdir()


class Notifier:
    """Wakes the listeners of a run, which it names by its key."""

    def __init__(self) -> None:
        self._listeners: dict[int, set[Listener]] = {}

    def notify(self, key: int) -> None:
        for listener in self._listeners.get(key, ()):
            listener.wake()

    @contextmanager
    def _listener(self, key: int) -> Iterator[Listener]:
        self._listeners.setdefault(key, set()).add(listener := Listener())
        try:
            yield listener
        finally:
            self._listeners[key].remove(listener)
            if not self._listeners[key]:
                del self._listeners[key]

    @asynccontextmanager
    async def listen(self, key: int, owners_socket: str | None) -> AsyncIterator[Listener]:
        """A listener is also woken when the owner dies, since its connection closes."""

        async def relay(path: str) -> None:
            with suppress(*_GONE):
                async with await anyio.connect_unix(path) as stream:
                    await stream.send(b"%d" % key)
                    async for _ in stream:
                        listener.wake()
            listener.wake()

        failure: Exception | None = None
        with self._listener(key) as listener:
            async with anyio.create_task_group() as group:
                if owners_socket:
                    group.start_soon(relay, owners_socket)
                try:
                    yield listener
                except Exception as error:
                    failure = error
                group.cancel_scope.cancel()
        # Raised out here, where the task group cannot wrap it.
        if failure:
            raise failure

    async def serve(
        self, home: Home, name: str, on_call: Callable[[], object], *, task_status: TaskStatus[Path]
    ) -> None:
        async def answer(stream: SocketStream) -> None:
            async with stream, anyio.create_task_group() as group:
                with suppress(ValueError, *_GONE):
                    key = int(await stream.receive(32))
                    on_call()
                    group.start_soon(self._relay_to, stream, key)
                    await stream.receive(1)
                group.cancel_scope.cancel()

        path = home.private / f"{name}.sock"
        if len(os.fsencode(path)) > _PATH_BYTES:
            path = Path(tempfile.mkdtemp(prefix=_ELSEWHERE, dir="/tmp"), "sock")
        try:
            async with await anyio.create_unix_listener(path, mode=0o600) as server:
                task_status.started(path)
                await server.serve(answer)
        finally:
            remove_socket(path)

    async def _relay_to(self, stream: SocketStream, key: int) -> None:
        with self._listener(key) as listener, suppress(*_GONE):
            while True:
                # The first byte covers whatever happened while the caller was connecting.
                await stream.send(b"!")
                await listener.wait()
