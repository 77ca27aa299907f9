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


class Ear:
    def __init__(self) -> None:
        self._rung = anyio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        """Returns at once if it has rung since the last wait."""
        await self._rung.wait()
        self._rung = anyio.Event()


def remove_socket(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.parent.name.startswith(_ELSEWHERE):
        with suppress(OSError):
            path.parent.rmdir()


class Doorbell:
    def __init__(self) -> None:
        self._ears: dict[int, set[Ear]] = {}

    def ring(self, key: int) -> None:
        for ear in self._ears.get(key, ()):
            ear.ring()

    @contextmanager
    def ear(self, key: int) -> Iterator[Ear]:
        self._ears.setdefault(key, set()).add(ear := Ear())
        try:
            yield ear
        finally:
            self._ears[key].remove(ear)
            if not self._ears[key]:
                del self._ears[key]

    @asynccontextmanager
    async def listen(self, key: int, owners_bell: str | None) -> AsyncIterator[Ear]:
        """Another process's bell also rings when that process dies, since its connection closes."""

        async def relay(path: str) -> None:
            with suppress(*_GONE):
                async with await anyio.connect_unix(path) as stream:
                    await stream.send(b"%d" % key)
                    async for _ in stream:
                        ear.ring()
            ear.ring()

        failure: Exception | None = None
        with self.ear(key) as ear:
            async with anyio.create_task_group() as group:
                if owners_bell:
                    group.start_soon(relay, owners_bell)
                try:
                    yield ear
                except Exception as error:
                    failure = error
                group.cancel_scope.cancel()
        # Raised out here, where the task group cannot wrap it.
        if failure:
            raise failure

    async def serve(
        self, home: Home, name: str, on_call: Callable[[], None], *, task_status: TaskStatus[Path]
    ) -> None:
        async def answer(stream: SocketStream) -> None:
            async with stream, anyio.create_task_group() as group:
                with suppress(ValueError, *_GONE):
                    key = int(await stream.receive(32))
                    on_call()
                    group.start_soon(self._chime, stream, key)
                    await stream.receive(1)
                group.cancel_scope.cancel()

        path = home.private / f"{name}.sock"
        if len(os.fsencode(path)) > _PATH_BYTES:
            path = Path(tempfile.mkdtemp(prefix=_ELSEWHERE, dir="/tmp"), "sock")
        try:
            async with await anyio.create_unix_listener(path, mode=0o600) as listener:
                task_status.started(path)
                await listener.serve(answer)
        finally:
            remove_socket(path)

    async def _chime(self, stream: SocketStream, key: int) -> None:
        with self.ear(key) as ear, suppress(*_GONE):
            while True:
                # The first byte covers whatever happened while the caller was connecting.
                await stream.send(b"!")
                await ear.wait()
