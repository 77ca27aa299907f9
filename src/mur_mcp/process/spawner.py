"""The server's end of the fork server."""

import errno
import itertools
import marshal
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import anyio

from mur_mcp.errors import MurError
from mur_mcp.event_loop import DescriptorWatch
from mur_mcp.process import kernel, seccomp

if TYPE_CHECKING:
    from mur_mcp.process.traps import Handler

_START_SECS = 30
# Imported, since a script is compiled anew at every start.
_HELPER = os.path.join(os.path.dirname(__file__), "helper")
_RUN = "import sys; sys.path.append(sys.argv[1]); import fork_server; fork_server.main(int(sys.argv[2]))"
# What a full socket gives: macOS has the last two, for a message with descriptors.
_FULL = (errno.EAGAIN, errno.EMSGSIZE, errno.ENOBUFS)
# macOS sends descriptors only with a message that fits its socket's buffer whole.
_BYTES_WITH_DESCRIPTORS = 4
# Some Python builds cannot start without these.
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class Launch(NamedTuple):
    """All that the fork server needs to start one process."""

    program: str
    argv: list[str]
    env: dict[str, str]
    folder: str
    # The cgroup files to write itself into.
    joins: list[str]
    rlimits: kernel.Rlimits
    # Whether its stdin becomes its controlling terminal.
    terminal: bool = False
    seccomp: bytes = b""
    # The keys of what it joins, in the namespace keeper.
    namespaces: tuple[int, ...] = ()
    # Descriptors of Landlock rulesets, which the spawner closes.
    rulesets: tuple[int, ...] = ()
    # A filter that hands some calls to the server, and what answers them there.
    traps: bytes = b""
    on_call: "Handler | None" = None


@dataclass
class Child:
    """A request to the fork server, and what has come of it."""

    number: int
    ended: anyio.Event = field(default_factory=anyio.Event)
    # Known only where no cgroup holds it.
    pid: int | None = None
    # Negative for a signal.
    status: int = 0
    cpu_seconds: float = 0
    descriptor: int | None = None
    error: str | None = None
    # Takes over the descriptor on which its trapped calls arrive.
    on_listener: Callable[[int], object] = os.close


class Spawner:
    """Owns one fork server. Sending never blocks the event loop: what does not fit waits in an outbox."""

    def __init__(self, wrapper: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        """`wrapper` is a command that runs its arguments in place."""
        self.alive = True
        self.on_death: Callable[[], object] = lambda: None
        self._socket, theirs = socket.socketpair()
        loader = {name: os.environ[name] for name in _LOADER_VARIABLES if name in os.environ}
        with theirs:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-ISc", _RUN, _HELPER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={"PYTHONUTF8": "1", "LC_ALL": "C.UTF-8", **loader, **(env or {})},
                start_new_session=True,
            )
        self._socket.setblocking(False)
        self._numbers = itertools.count()
        self._children: dict[int, Child] = {}
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._inbox = bytearray()
        self._lent: deque[int] = deque()
        self._watch = DescriptorWatch(self._socket.fileno())
        self._watch.while_readable(self._read)

    async def ready(self) -> None:
        """Raises OSError, with its last words, if it does not start."""
        hello = self._request("hello", (kernel.LINUX, seccomp.for_every_job()))
        try:
            with anyio.move_on_after(_START_SECS):
                await hello.ended.wait()
        except BaseException:
            self.close()
            raise
        if hello.error or not hello.ended.is_set():
            self.process.kill()
            self.close()
            words = self.process.communicate()[1].decode(errors="replace").split()
            raise OSError(" ".join(words)[-300:] or "it was killed")

    def spawn(self, launch: Launch, streams: Sequence[int]) -> Child:
        """Takes ownership of `streams`: stdin, stdout and stderr."""
        return self._request("spawn", launch._asdict() | {"on_call": None}, [*streams, *launch.rulesets])

    async def ask(self, verb: str, details: object = None) -> int | None:
        """Waits until it is done, for the descriptor that it may yield. Raises OSError if it fails."""
        request = self._request(verb, details)
        # The answer is quick, and a descriptor that nobody took would stay open.
        with anyio.move_on_after(_START_SECS, shield=True):
            await request.ended.wait()
        if request.error or not request.ended.is_set():
            raise OSError(request.error or "the fork server does not answer")
        return request.descriptor

    def tell(
        self, verb: str, details: object = None, number: int = 0, descriptors: Sequence[int] = ()
    ) -> None:
        body = marshal.dumps((number, verb, details))  # type: ignore[arg-type]
        self._outbox.append((len(body).to_bytes(4) + body, list(descriptors)))
        if not self.alive:
            self._discard_outbox()
        elif len(self._outbox) == 1 and not self._flush():
            self._watch.while_writable(self._flush_later)

    def close(self) -> None:
        """The fork server then kills every tree and removes its cgroups."""
        if not self.alive:
            return
        self.alive = False
        self._watch.stop_reading()
        self._watch.stop_writing()
        self._socket.close()
        self._discard_outbox()
        for child in self._children.values():
            child.error = "the fork server died"
            child.ended.set()

    def _request(self, verb: str, details: object, descriptors: Sequence[int] = ()) -> Child:
        child = Child(next(self._numbers))
        self.tell(verb, details, child.number, descriptors)
        if not self.alive:
            raise MurError("E-RUN-014", "the fork server died")
        self._children[child.number] = child
        return child

    def _flush(self) -> bool:
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                if descriptors:
                    part = data if kernel.LINUX else data[:_BYTES_WITH_DESCRIPTORS]
                    sent = socket.send_fds(self._socket, [part], descriptors)
                else:
                    sent = self._socket.send(data)
            except OSError as error:
                if error.errno in _FULL:
                    return False
                self.process.kill()  # its death is then read from the socket
                self._discard_outbox()
                break
            for descriptor in descriptors:
                os.close(descriptor)
            self._outbox.popleft()
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
        return True

    def _flush_later(self) -> None:
        if self._flush():
            self._watch.stop_writing()

    def _discard_outbox(self) -> None:
        while self._outbox:
            for descriptor in self._outbox.pop()[1]:
                os.close(descriptor)

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except BlockingIOError:
            return
        except ConnectionError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self._lent.append(descriptor)
        if not data:
            self.close()
            self.on_death()
        self._inbox += data
        while len(self._inbox) >= (end := 4 + int.from_bytes(self._inbox[:4])):
            number, verb, value = marshal.loads(self._inbox[4:end])
            del self._inbox[:end]
            child = self._children[number]
            if verb == "pid":
                child.pid = value
            elif verb == "error":
                child.error = value
            elif verb == "listener":
                if self._lent:
                    child.on_listener(self._lent.popleft())
            elif verb == "descriptor":
                child.descriptor = self._lent.popleft() if self._lent else None
                child.error = "too many files are open" if child.descriptor is None else None
            else:
                child.status, child.cpu_seconds = value
                self._children.pop(number).ended.set()
