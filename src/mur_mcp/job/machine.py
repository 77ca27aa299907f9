"""What all the jobs on one machine share."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import anyio

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.job.disk_usage import DiskUsage
from mur_mcp.sandbox.host import Host, open_host

if TYPE_CHECKING:
    from mur_mcp.models.client import ModelClient
    from mur_mcp.wasm.runtime import Runtime

T = TypeVar("T")
Args = TypeVarTuple("Args")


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
