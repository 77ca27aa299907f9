"""Answering the system calls that a job's seccomp filter hands to the server.

A job can change its memory and its descriptors while we look at them. So a handler that guards something
takes a copy, checks the copy, and makes the call itself; it never lets a checked call go on.
"""

import ctypes
import errno
import fcntl
import logging
import os
import re
import select
import struct
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from mur_mcp.event_loop import DescriptorWatch
from mur_mcp.process import kernel, seccomp

_RECEIVE, _SEND, _IS_VALID, _GO_ON = 0xC0502100, 0xC0182101, 0x40082102, 1
_PIDFD_GETFD, _HERE, _NO_FOLLOW, _EMPTY_PATH, _PATH_BYTES = 438, -100, 0x100, 0x1000, 4096
# For the calls that take a folder's descriptor before their path: the argument that holds their flags.
_FLAGS_AT = {
    "fchmodat": None,
    "futimesat": None,
    "unlinkat": None,
    "fchmodat2": 3,
    "fchownat": 4,
    "utimensat": 3,
}

libc = ctypes.CDLL(None, use_errno=True)
log = logging.getLogger(__name__)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


@dataclass
class TrappedCall:
    """One system call, whose thread waits for the answer."""

    name: str
    thread: int
    arguments: tuple[int, ...]
    # The processes of its job.
    members: Callable[[], Collection[int]]
    # Raises if the thread has died, and its id may be another's.
    require_alive: Callable[[], object]

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, address: int, size: int) -> bytes:
        """Less than `size` where the thread's memory ends."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            try:
                data = os.pread(memory.fileno(), size, address)
            except (OSError, OverflowError):
                raise OSError(errno.EFAULT, "bad address") from None
        self.require_alive()
        return data

    def text(self, address: int) -> str:
        return os.fsdecode(self.memory(address, _PATH_BYTES).partition(b"\0")[0])

    def through_proc(self, path: str, folder: int = _HERE) -> str:
        """A path that leads the server where this one leads the job."""
        own = f"/proc/{self.thread}"
        if path.startswith("/"):
            named = re.sub(r"^/proc/(thread-)?self(?=/)|^/dev(?=/fd/)", own, path)
            return named if named != path else f"{own}/root{path}"
        start = f"{own}/cwd" if folder == _HERE else f"{own}/fd/{folder}"
        return f"{start}/{path}" if path else start

    @property
    def path(self) -> str:
        """The file that the call is about."""
        return self.target()[0]

    def target(self) -> tuple[str, bool, tuple[int, ...]]:
        """That file, whether a link there is followed, and the arguments after it."""
        name, arguments = self.name, self.arguments
        if name not in _FLAGS_AT and name.startswith("f"):
            return self.through_proc("", self.integer(0)), True, arguments[1:]
        at = name in _FLAGS_AT
        flags = arguments[index] if (index := _FLAGS_AT.get(name)) else 0
        path = self.text(arguments[at]) if arguments[at] else None
        if path == "" and not flags & _EMPTY_PATH:
            raise FileNotFoundError(errno.ENOENT, "an empty path")
        if path is None and name not in ("utimensat", "futimesat"):
            raise OSError(errno.EFAULT, "bad address")
        follows = not path or not (flags & _NO_FOLLOW or name.startswith("l"))
        return self.through_proc(path or "", self.integer(0) if at else _HERE), follows, arguments[at + 1 :]

    def descriptor(self, number: int) -> int:
        """Our own descriptor of the job's open file."""
        process = os.pidfd_open(process_of(self.thread))
        try:
            self.require_alive()
            return checked(libc.syscall(_PIDFD_GETFD, process, number, 0))
        finally:
            os.close(process)


# Returns 0 or an errno, or None to let the call go on. An OSError that it raises is the call's.
Handler = Callable[[TrappedCall], int | None]


def process_of(thread: int) -> int:
    return int(kernel.read(f"/proc/{thread}/status").partition("\nTgid:")[2].split()[0])


def supervise(listener: int, handler: Handler, members: Callable[[], Collection[int]]) -> None:
    """Owns the listener until its last process has gone. Most jobs trap nothing, and need no thread."""
    watch, events = DescriptorWatch(listener), select.poll()
    events.register(listener, select.POLLIN)

    def wake() -> None:
        watch.stop_reading()
        if any(event == select.POLLHUP for _, event in events.poll(0)):
            os.close(listener)
        else:
            threading.Thread(target=serve, name="trapped calls", daemon=True).start()

    def serve() -> None:
        # Capabilities are each thread's own. A root server must not do for a job what the job could not.
        checked(libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)))
        with open(listener, "rb", buffering=0):
            while not events.poll()[0][1] & select.POLLHUP:
                with suppress(OSError):  # a signal took the call back
                    fcntl.ioctl(listener, _RECEIVE, request := bytearray(80))
                    arguments = os.dup(listener), bytes(request), handler, members
                    # It may block for as long as its peer likes.
                    if seccomp.name_of(struct.unpack_from("i", request, 16)[0]) == "connect":
                        threading.Thread(target=_answer, args=arguments, daemon=True).start()
                    else:
                        _answer(*arguments)

    watch.while_readable(wake)


def _answer(listener: int, request: bytes, handler: Handler, members: Callable[[], Collection[int]]) -> None:
    key, thread, number, *arguments = struct.unpack("QI4xi12x6Q", request)
    call = TrappedCall(
        seccomp.name_of(number),
        thread,
        tuple(arguments),
        members,
        lambda: fcntl.ioctl(listener, _IS_VALID, request[:8]),
    )
    try:
        error = handler(call)
    except OSError as failure:
        error = failure.errno or errno.EPERM
    except Exception:
        log.exception("a job's %s could not be answered", call.name)
        error = errno.EPERM
    with open(listener, "rb", buffering=0), suppress(OSError):
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, -(error or 0), _GO_ON * (error is None)))
