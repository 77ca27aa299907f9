"""One running process, and our ends of its pipes or terminal."""

import errno
import os
import tempfile
import termios
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from signal import SIGKILL
from typing import NamedTuple, Protocol

import anyio

from mur_mcp.errors import MurError
from mur_mcp.event_loop import DescriptorWatch
from mur_mcp.process.spawner import Child, Spawner

Sink = Callable[[bytes], object]

_CHUNK = 1 << 16
# More than a pipe or a terminal can hold, so that a drain ends though a background process goes on writing.
_MOST_WAITING = 1 << 20
ROWS, COLUMNS = 40, 120


class OutputEnd:
    """Read for as long as the job lasts: closing it would kill a background process at its next write."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        self._watch = DescriptorWatch(descriptor)
        self._sink: Sink | None = None
        self.failure: Exception | None = None
        self._on_failure: Callable[[], None] = lambda: None
        self.closed = False

    def pour(self, sink: Sink, on_failure: Callable[[], None]) -> None:
        self._sink, self._on_failure = sink, on_failure
        if not self.closed:
            self._watch.while_readable(self._read)

    def drain(self) -> None:
        """Delivers what has been written so far; anything later is dropped."""
        left = _MOST_WAITING
        while left > 0 and not self.closed and (size := self._read()):
            left -= size
        self._sink = None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._watch.stop_reading()
            os.close(self._descriptor)

    def _read(self) -> int:
        try:
            data = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal ends
            data = b""
        if not data:
            self.close()
        elif self._sink:
            try:
                self._sink(data)
            except Exception as error:
                self._sink, self.failure = None, error
                self._on_failure()
        return len(data)


class InputEnd:
    """What an interactive process reads."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        self._turn = anyio.Lock()
        self.closed = False

    async def send(self, data: bytes) -> None:
        async with self._turn:
            unsent = memoryview(data)
            try:
                while unsent:
                    if self.closed:
                        raise anyio.ClosedResourceError
                    try:
                        unsent = unsent[os.write(self._descriptor, unsent) :]
                    except BlockingIOError:
                        await anyio.wait_writable(self._descriptor)
            except (anyio.ClosedResourceError, OSError):
                raise BrokenPipeError(errno.EPIPE, "the process reads no more input") from None

    def send_now(self, data: bytes) -> None:
        """What does not fit is dropped."""
        with suppress(OSError):
            if not self.closed:
                os.write(self._descriptor, data)

    @property
    def hides_typing(self) -> bool:
        """At a password prompt. A line editor turns the echo off too, but also takes single keys."""
        with suppress(termios.error):
            modes = termios.ECHO | termios.ICANON
            return not self.closed and termios.tcgetattr(self._descriptor)[3] & modes == termios.ICANON
        return False

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)


class Wiring(NamedTuple):
    """What a process's three streams are to be."""

    # All of its input, as a file. With none, it reads /dev/null.
    stdin: bytes | None = None
    split_stderr: bool = False
    # With either of these, its input is whatever `Process.send` is given.
    interactive: bool = False
    terminal: bool = False


class Streams:
    """A process's stdin, stdout and stderr, with our ends of them."""

    def __init__(self, wiring: Wiring, terminal: tuple[int, int] | None) -> None:
        """Takes ownership of the terminal's two ends."""
        self.input: InputEnd | None = None
        ours, stdout = terminal or os.pipe()
        if terminal:
            termios.tcsetwinsize(ours, (ROWS, COLUMNS))
            stdin, self.input = os.dup(stdout), InputEnd(os.dup(ours))
        elif wiring.interactive:
            stdin, writing = os.pipe()
            self.input = InputEnd(writing)
        elif wiring.stdin is None:
            stdin = os.open(os.devnull, os.O_RDONLY)
        else:
            with tempfile.TemporaryFile() as file:
                file.write(wiring.stdin)
                file.seek(0)
                stdin = os.dup(file.fileno())
        errors, stderr = os.pipe() if wiring.split_stderr else (None, os.dup(stdout))
        self.outputs = [OutputEnd(descriptor) for descriptor in (ours, errors) if descriptor is not None]
        self.theirs = (stdin, stdout, stderr)
        self.input_inode = os.fstat(stdin).st_ino

    def close(self) -> None:
        for end in filter(None, (self.input, *self.outputs)):
            end.close()


@dataclass(frozen=True)
class Exit:
    """How a process ended, and the limit that it met."""

    # 128 + the signal, for a process that one killed.
    code: int
    resource_limit: str | None = None
    limit_line: str | None = None


class Keeping(Protocol):
    """What takes the whole job to know of one of its processes. The job's process tree is this."""

    async def find_members(self) -> list[int]: ...

    async def conclude(self, process: "Process") -> Exit:
        """Called once it has exited, before the last of its output is read."""

    async def stop(self, process: "Process") -> None: ...


class Process:
    """A command of a job: its input, its output and its exit."""

    def __init__(self, spawner: Spawner, child: Child, streams: Streams, tree: Keeping) -> None:
        self._spawner, self.child, self.streams, self._tree = spawner, child, streams, tree
        # Set for a service. Any command that starts beside it is a check on it, and not the job's work.
        self.is_whole_job = False

    async def members(self) -> list[int]:
        """The pids of all the job's processes."""
        return await self._tree.find_members()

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
            self.streams.input.close()

    def signal(self, number: int) -> None:
        """Sends it to the process's group."""
        if self.running:
            self._spawner.tell("signal", int(number), self.child.number)

    async def pump(self, on_stdout: Sink, on_stderr: Sink | None = None) -> Exit:
        """Returns when the process exits, whatever it left in the background. A cancel stops it."""
        outputs = self.streams.outputs
        for output, sink in zip(outputs, (on_stdout, on_stderr or on_stdout), strict=False):
            output.pour(sink, partial(self.signal, SIGKILL))
        try:
            await self.child.ended.wait()
            if self.child.error:
                what = f"the process could not be started, or was lost: {self.child.error}"
                raise MurError("E-RUN-014", what)
            ended = await self._tree.conclude(self)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await self._tree.stop(self)
            raise
        finally:
            for output in outputs:
                output.drain()
            if self.streams.input:
                self.streams.input.close()
        for output in outputs:
            if output.failure:
                raise output.failure
        return ended
