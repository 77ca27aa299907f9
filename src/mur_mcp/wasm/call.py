"""One call into a component: its interface (see wit/), its grants, and the state of its thread."""

import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from mur_mcp.config.capabilities import ComponentLimits
from mur_mcp.errors import MurError

Role = Literal["tool", "script", "hook", "driver"]

EXPORTS: dict[Role, tuple[str, ...]] = {
    "tool": ("murmur:tool/run@0.2.0", "murmur:tool/run@0.1.0"),
    "driver": ("murmur:tool/run@0.2.0", "murmur:tool/run@0.1.0"),
    "script": ("murmur:capsule/run@0.1.0",),
    "hook": ("murmur:hook/lifecycle@0.5.0",),
}
# Signs of progress that a guest may give, and that we have no use for.
UNHEARD = ("emit-thinking-chunk", "tool-call-started", "tool-call-input-bytes")
IMPORTS = {
    "murmur:tool-registry/invoke@0.1.0": ("invoke",),
    "murmur:tool-registry/invoke@0.2.0": ("invoke",),
    "murmur:task/task@0.1.0": ("request-input",),
    "murmur:text/chunks@0.1.0": ("emit-chunk", "emit-thinking-chunk"),
    "murmur:stream/events@0.1.0": ("emit-chunk", *UNHEARD),
}
# Gives the `host:port` that stands for a scheme and an authority, in a guest's thread. Raises ValueError.
Addresser = Callable[[str, str], str]

_KEPT_OUTPUT = 64 * 1024


class Export(NamedTuple):
    """A function to call: the component's file, its name in messages, and the role that it plays."""

    path: Path
    name: str
    role: Role
    function: str = "run"


class Preopen(NamedTuple):
    """A folder that a guest sees."""

    folder: Path
    guest_path: str
    writable: bool


@dataclass(frozen=True)
class GuestGrants:
    """What one call may use."""

    limits: ComponentLimits
    # Opens the guest's way out, for as long as the call lasts.
    network: Callable[[], AbstractAsyncContextManager[Addresser]]
    mounts: Sequence[Preopen] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # What answers each imported function, by its name.
    imports: Mapping[str, Callable[..., Awaitable[Any]]] = field(default_factory=dict)
    # Given the end of what the guest printed, once the call is over.
    on_printed: Callable[[bytes], object] = lambda _: None


class SharedMemory(Protocol):
    """The memory that all of a server's jobs have together. Guests' threads call it."""

    def reserve_memory(self, size: int) -> bool: ...

    def release_memory(self, size: int) -> None: ...


class CallDeadline(MurError):
    """A call outlasted deadline_seconds. `began` is when that time began: after its compile, and its turn."""

    def __init__(self, name: str, seconds: float, began: float) -> None:
        what = f"{name} hit its limit: deadline_seconds is {seconds:g}, and it had not returned"
        super().__init__("E-RUN-001", what, "raise capabilities.limits.deadline_seconds")
        self.began = began


def over_limit(name: str, key: str, limit: int, tried: object) -> MurError:
    what = f"{name} hit its limit: {key} is {limit}, and it tried to reach {tried}"
    return MurError("E-RUN-001", what, f"raise capabilities.limits.{key}")


class GuestCall:
    """One call under way, as its thread and the event loop both see it."""

    def __init__(
        self,
        name: str,
        grants: GuestGrants,
        post: Callable[[object], object],
        new_epoch: Callable[[], None],
        shared: SharedMemory | None,
    ) -> None:
        """`post` hands something to the task that awaits the call."""
        self.name, self.grants, self.post, self._new_epoch = name, grants, post, new_epoch
        self._shared = shared
        self.stopped = threading.Event()
        # Why the host ended the call; wasmtime's own error then says nothing new.
        self.failure: MurError | None = None
        self.memory_used = 0
        self.printed = bytearray()
        # Set for a guest that imports wasi:http.
        self.address: Addresser
        # Our own small components, once they have an instance in the call's store.
        self.is_ready: Any = None
        self.sender: Any = None
        self._answered = threading.Event()
        self._answer: Any = None

    def stop(self, failure: MurError | None = None) -> None:
        self.failure = self.failure or failure
        self.stopped.set()
        self._new_epoch()
        self._answered.set()

    def take_memory(self, more: int) -> bool:
        """All of the call's memories count together."""
        limit, tried = self.grants.limits.memory_bytes, self.memory_used + more
        if tried > limit:
            self.stop(over_limit(self.name, "memory_bytes", limit, tried))
            return False
        if self._shared and not self._shared.reserve_memory(more):
            what = f"{self.name} could not reach {tried} bytes: all jobs together are at their memory ceiling"
            self.stop(MurError("E-RUN-001", what, "run fewer at once, or raise host.memory_ceiling_bytes"))
            return False
        self.memory_used = tried
        return True

    def return_memory(self) -> None:
        if self._shared and self.memory_used:
            self._shared.release_memory(self.memory_used)

    def print(self, data: bytes) -> None:
        self.printed += data[-_KEPT_OUTPUT:]
        del self.printed[:-_KEPT_OUTPUT]

    def ask_host(self, function: str, arguments: Sequence[Any]) -> Any:
        """Blocks the guest's thread until `answer` or `stop`."""
        self._answered.clear()
        if not self.stopped.is_set():
            self.post(HostRequest(function, arguments))
            self._answered.wait()
        return self._answer

    def answer(self, value: Any) -> None:
        self._answer = value
        self._answered.set()


class HostRequest(NamedTuple):
    """A guest has called one of its imports."""

    function: str
    arguments: Sequence[Any]


class _Current(threading.local):
    call: GuestCall


# wasmtime calls back on the thread that entered it, and each call has a thread to itself.
current = _Current()


def require_hook_version(path: Path) -> None:
    """Looks for the interface's name in the file, so that a dispatch need not wait for a compile."""
    found, served = re.findall(rb"murmur:hook/lifecycle@\d+\.\d+\.\d", path.read_bytes()), EXPORTS["hook"][0]
    if found and served.encode() not in found:
        what = f"{path} exports {found[0].decode()}, and only {served} is served"
        raise MurError("E-RUN-001", what, f"rebuild it for {served}")
