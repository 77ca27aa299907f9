"""A running process, and its output."""

import asyncio
import fcntl
import os
import struct
import termios
from collections.abc import Callable, Sequence

import anyio

from mur_mcp.errors import MurError
from mur_mcp.host.process.evidence import Exit
from mur_mcp.host.process.spawner import Child, Spawner

Sink = Callable[[bytes], object]

_CHUNK = 1 << 16
_KILL_SECS = 5


class Pipe:
    """Read for as long as the job lasts: closing it would kill a background process at its next write."""

    def __init__(self) -> None:
        self._descriptor, self.far_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._loop = asyncio.get_running_loop()
        self._sink: Sink | None = None
        self.failure: Exception | None = None
        self._on_failure: Callable[[], None] = lambda: None
        self.closed = False

    def pour(self, sink: Sink, on_failure: Callable[[], None]) -> None:
        self._sink, self._on_failure = sink, on_failure
        self._loop.add_reader(self._descriptor, self._read)

    def drain(self) -> None:
        """Delivers what has been written so far; anything later is dropped."""
        if not self.closed:
            waiting = struct.unpack("i", fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)))[0]
            self._read(max(waiting, 1))
        self._sink = None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)

    def _read(self, size: int = _CHUNK) -> None:
        try:
            data = os.read(self._descriptor, size)
        except BlockingIOError:
            return
        if not data:
            self.close()
        elif self._sink:
            try:
                self._sink(data)
            except Exception as error:
                self._sink, self.failure = None, error
                self._on_failure()


class Process:
    def __init__(
        self, spawner: Spawner, child: Child, pipes: Sequence[Pipe], judge: Callable[[int], Exit]
    ) -> None:
        self._spawner, self.child, self.pipes, self._judge = spawner, child, pipes, judge

    def kill(self) -> None:
        if not self.child.ended.is_set():
            self._spawner.tell("kill", number=self.child.number)

    async def pump(self, on_stdout: Sink, on_stderr: Sink | None = None) -> Exit:
        """Returns when the process exits, whatever it left in the background. A cancel kills its group."""
        for pipe, sink in zip(self.pipes, (on_stdout, on_stderr or on_stdout), strict=False):
            pipe.pour(sink, self.kill)
        try:
            await self.child.ended.wait()
        except BaseException:
            with anyio.move_on_after(_KILL_SECS, shield=True):
                # With no cgroup, descendants can be found only while their parent lives.
                if self.child.pid:
                    from mur_mcp.host.process.strays import kill_strays

                    await anyio.to_thread.run_sync(kill_strays, [self.child.pid], None)
                self.kill()
                await self.child.ended.wait()
            raise
        finally:
            for pipe in self.pipes:
                pipe.drain()
        for pipe in self.pipes:
            if pipe.failure:
                raise pipe.failure
        if self.child.error:
            raise MurError("E-RUN-014", f"the process could not be started, or was lost: {self.child.error}")
        return self._judge(self.child.status)
