"""What all the jobs on one machine share."""

import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, TypeVarTuple

import anyio

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.event_loop import Pending, in_own_thread
from mur_mcp.files import stats_within
from mur_mcp.sandbox.host import Host, open_host

if TYPE_CHECKING:
    from mur_mcp.models.client import ModelClient
    from mur_mcp.wasm.runtime import Runtime

T = TypeVar("T")
Args = TypeVarTuple("Args")
_TICK_NS, _FEW_ENTRIES = 20_000_000, 5000


class Clock:
    """Monotonic time, which on Linux and macOS stands still while the machine sleeps."""

    def now(self) -> float:
        return time.monotonic()

    def until(self, moment: float) -> anyio.CancelScope:
        """A scope that is cancelled at `moment`."""
        return anyio.move_on_after(None if moment == math.inf else moment - self.now())

    async def sleep(self, seconds: float) -> None:
        with self.until(self.now() + seconds):
            await anyio.sleep_forever()


class FolderSize(Counter[int]):
    """A folder's bytes, by the tick in which they were last written."""

    @classmethod
    def of(cls, items: Iterable[os.stat_result]) -> Self:
        usage = cls()
        for item in items:
            size = max(item.st_size, item.st_blocks * 512) // max(item.st_nlink, 1)
            usage[item.st_ctime_ns // _TICK_NS] += size
        return usage

    def since(self, moment_ns: int) -> int:
        return sum(size for tick, size in self.items() if tick >= moment_ns // _TICK_NS)


class Gauge:
    """The size of one folder, for the jobs at work in it. Those that ask during a walk share its result."""

    def __init__(self, folder: Path, walkers: ThreadPoolExecutor) -> None:
        self.folder, self.users, self._is_large = folder, 0, False
        self._walkers, self._first_look = walkers, anyio.Lock(fast_acquire=True)
        self.latest: Pending[FolderSize] | None = None

    async def at_start(self) -> Pending[FolderSize]:
        """What the folder holds as a job starts, which other jobs there may have measured already.

        A small folder is measured before the job can write in it, however busy the machine or the walkers
        are. A job does not wait for a large one.
        """
        async with self._first_look:
            if self.latest and (self.latest.messages or self._is_large):
                return self.latest
            items = await in_own_thread(lambda: list(islice(stats_within(self.folder), _FEW_ENTRIES)))
            if len(items) == _FEW_ENTRIES:
                self._is_large = True
                return self.measure()
            self.latest = size = Pending[FolderSize]()
            size.post(FolderSize.of(items))
            await size.get()
            return size

    def measure(self) -> Pending[FolderSize]:
        if not self.latest or self.latest.messages:
            self.latest = Pending()
            self._walkers.submit(self._walk, self.latest)
        return self.latest

    def _walk(self, result: Pending[FolderSize]) -> None:
        result.post(FolderSize.of(takewhile(lambda _: self.users, stats_within(self.folder))))


class DiskUsage:
    """Holds one Gauge for each folder that jobs are using, and the two threads that walk them."""

    def __init__(self) -> None:
        self._walkers = ThreadPoolExecutor(2, "mur-disk")
        self._gauges: dict[Path, Gauge] = {}

    @contextmanager
    def gauge(self, folder: Path) -> Iterator[Gauge]:
        gauge = self._gauges.setdefault(folder, Gauge(folder, self._walkers))
        gauge.users += 1
        try:
            yield gauge
        finally:
            gauge.users -= 1
            if not gauge.users:
                del self._gauges[folder]


class Machine:
    """The host, clock, threads, model client and WebAssembly runtime that its jobs share."""

    def __init__(self, home: Home, settings: HostSettings, host: Host, clock: Clock) -> None:
        self.home, self.settings, self.host, self.clock = home, settings, host, clock
        self.disk = DiskUsage()
        # Apart from anyio's default pool, which the protocol stream needs.
        self._threads = anyio.CapacityLimiter(16)

    @cached_property
    def llm(self) -> "ModelClient":
        from mur_mcp.models.client import ModelClient

        return ModelClient()

    @cached_property
    def wasm(self) -> "Runtime":
        from mur_mcp.wasm.runtime import Runtime

        return Runtime(self.home.private / "compiled", self.host)

    def reconfigure(self, settings: HostSettings) -> None:
        """Later jobs run under these."""
        self.settings = self.host.settings = settings

    async def in_thread(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await anyio.to_thread.run_sync(function, *args, limiter=self._threads)


@asynccontextmanager
async def open_machine(home: Home, settings: HostSettings, clock: Clock) -> AsyncIterator[Machine]:
    async with open_host(settings, home.root) as host:
        machine = Machine(home, settings, host, clock)
        try:
            yield machine
        finally:
            if "llm" in vars(machine):
                with anyio.move_on_after(0.05, shield=True):
                    await machine.llm.aclose()
