"""One running process."""

import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from mur_mcp.errors import MurError
from mur_mcp.process.spawner import Child, Spawner
from mur_mcp.process.streams import Sink, Streams

_SIGKILL = 9


@dataclass(frozen=True)
class Exit:
    """How a process ended, and the limit that it met."""

    # 128 + the signal, for a process that one killed.
    code: int
    resource_limit: str | None = None
    limit_line: str | None = None


class Process:
    """A command of a job: its input, its output and its exit."""

    def __init__(
        self,
        spawner: Spawner,
        child: Child,
        streams: Streams,
        judge: Callable[[int], Exit],
        stop: Callable[["Process"], Awaitable[None]],
    ) -> None:
        self._spawner, self.child, self.streams = spawner, child, streams
        self._judge, self._stop = judge, stop

    @property
    def running(self) -> bool:
        return not self.child.ended.is_set()

    async def send(self, data: bytes) -> None:
        """Waits while its input is full. Raises BrokenPipeError once it has ended, or if it has no input."""
        if not self.streams.input:
            raise BrokenPipeError(errno.EPIPE, "the process was started without input")
        await self.streams.input.send(data)

    def close_input(self) -> None:
        if self.streams.input:
            self.streams.input.end()

    def signal(self, number: int) -> None:
        """Sends it to the process's group."""
        if self.running:
            self._spawner.tell("signal", int(number), self.child.number)

    def kill(self) -> None:
        self.signal(_SIGKILL)

    async def pump(self, on_stdout: Sink, on_stderr: Sink | None = None) -> Exit:
        """Returns when the process exits, whatever it left in the background. A cancel stops it."""
        outputs = self.streams.outputs
        for output, sink in zip(outputs, (on_stdout, on_stderr or on_stdout), strict=False):
            output.pour(sink, self.kill)
        try:
            await self.child.ended.wait()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._stop(self)
            raise
        finally:
            for output in outputs:
                output.drain()
            if self.streams.input:
                self.streams.input.close()
        for output in outputs:
            if output.failure:
                raise output.failure
        if self.child.error:
            raise MurError("E-RUN-014", f"the process could not be started, or was lost: {self.child.error}")
        return self._judge(self.child.status)
