"""Our ends of a process's pipes or terminal."""

import errno
import fcntl
import os
import struct
import termios
from collections.abc import Callable

import anyio

from mur_mcp.event_loop import DescriptorWatch

Sink = Callable[[bytes], object]

_CHUNK = 1 << 16
# More than a pipe or a terminal can hold, so that a drain ends though a background process goes on writing.
_MOST_WAITING = 1 << 20
_ROWS, _COLUMNS = 40, 120


class Output:
    """Read for as long as the job lasts: closing it would kill a background process at its next write."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        self._readiness = DescriptorWatch(descriptor)
        self._sink: Sink | None = None
        self.failure: Exception | None = None
        self._on_failure: Callable[[], None] = lambda: None
        self.closed = False

    def pour(self, sink: Sink, on_failure: Callable[[], None]) -> None:
        self._sink, self._on_failure = sink, on_failure
        if not self.closed:
            self._readiness.while_readable(self._read)

    def drain(self) -> None:
        """Delivers what has been written so far; anything later is dropped."""
        left = _MOST_WAITING
        while left > 0 and not self.closed and (size := self._read()):
            left -= size
        self._sink = None

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._readiness.stop_reading()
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


class Input:
    """What an interactive process reads."""

    def __init__(self, descriptor: int, *, terminal: bool) -> None:
        self._descriptor, self._terminal = descriptor, terminal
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

    def end(self) -> None:
        """A terminal has no closing of one direction, so it gets Ctrl-D."""
        if self._terminal and not self.closed:
            try:
                os.write(self._descriptor, b"\x04")
            except OSError:
                self.close()
        else:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)


class Streams:
    """A process's stdin, stdout and stderr, with our ends of them."""

    def __init__(
        self, stdin: int | None, *, split_stderr: bool, terminal: tuple[int, int] | None = None
    ) -> None:
        """Takes ownership of the descriptors. With neither `stdin` nor a terminal, the input is a pipe."""
        self.input: Input | None = None
        if terminal:
            ours, stdout = terminal
            fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
            stdin, self.input = os.dup(stdout), Input(os.dup(ours), terminal=True)
        else:
            ours, stdout = os.pipe()
        if stdin is None:
            stdin, writing = os.pipe()
            self.input = Input(writing, terminal=False)
        self.outputs = [Output(ours)]
        if split_stderr:
            errors, stderr = os.pipe()
            self.outputs.append(Output(errors))
        else:
            stderr = os.dup(stdout)
        self.theirs = (stdin, stdout, stderr)

    def close(self) -> None:
        for end in filter(None, (self.input, *self.outputs)):
            end.close()
