"""What can end a job from outside: a stop request, its deadline, a dismissal, or its folders' size."""

import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random

import anyio

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.event_loop import Pending, watched_after
from mur_mcp.job.machine import FolderSize, Machine
from mur_mcp.job.seam import Dismissed, Extended, Heartbeat, JobHost, JobSpec, Settlement, Stop, Typed
from mur_mcp.records.folder import Trace

# Most commands are over by then, and their watchers would be a good part of their cost.
WATCH_AFTER_SECS = 0.05
# A deadline seen this late passed while the server was suspended; so may the job's own end have.
_LATE_SECS, _CATCH_UP_SECS = 0.02, 0.25
_LATE_BASELINE_SECS = 1
_DISMISSED = Settlement("done", "✓ done: the service was stopped once its followers had ended")

# What a job's folders held at its start: known, being measured, or left until the job has lasted a while.
Baseline = int | Pending[FolderSize] | None


@dataclass(frozen=True)
class DiskQuota:
    """workdir_max_bytes: the bound on what a job adds to all the folders that it writes."""

    limit: int
    # By their names in the job's log. The first is where it works.
    folders: Mapping[Path, str]
    baseline: Baseline
    on_breach: Callable[[], None]
    log: Callable[..., None]
    # Those of them that earlier jobs have written in too. There, only what is written from now on counts.
    lasting: Collection[Path]
    started_ns: int = field(default_factory=time.time_ns)

    async def breach(self, machine: Machine) -> Settlement:
        """Returns once the folders are too large."""
        clock, interval = machine.clock, machine.settings.workdir_check_interval_secs
        # Jobs in one folder keep one beat, and share the walk. The others must not all wake at once.
        offset = Random(bytes(next(iter(self.folders)))).uniform(0, interval)
        sizes: dict[Path, int] = {}
        with ExitStack() as stack:
            gauges = [stack.enter_context(machine.disk.gauge(folder)) for folder in self.folders]
            if (given := self.baseline) is None:
                await anyio.sleep(min(interval, _LATE_BASELINE_SECS))
                given = gauges[0].latest or gauges[0].measure()
            baseline = given if isinstance(given, int) else (await given.get()).total()
            while (total := sum(sizes.values()) - baseline) <= self.limit:
                await clock.sleep(interval - (clock.now() + offset) % interval)
                for gauge in gauges:
                    usage, is_lasting = await gauge.measure().get(), gauge.folder in self.lasting
                    sizes[gauge.folder] = usage.since(self.started_ns) if is_lasting else usage.total()
        what = (
            f"the job's folders hold {total} bytes ({format_size(total)}), "
            f"over workdir_max_bytes of {self.limit} ({format_size(self.limit)})"
        )
        error = MurError("E-RUN-013", what)
        self.on_breach()
        self.log(
            str(error),
            *(f"  {self.folders[folder]} {folder}: {size} bytes" for folder, size in sizes.items()),
        )
        self.log(f"  of which the job was given {baseline} bytes")
        advice = f"resource_limit: workdir_max_bytes — {what}. Write less, or raise it."
        return replace(Settlement.failed(error), resource_limit="workdir_max_bytes", advice=advice)


class Watchdog:
    """Cancels a job's work when something ends it, and keeps the reason. It also sends heartbeats."""

    def __init__(self, spec: JobSpec, host: JobHost, machine: Machine, trace: Trace) -> None:
        self._spec, self._host, self._machine, self._trace = spec, host, machine, trace
        self._clock = machine.clock
        self._started, self._deadline = self._clock.now(), spec.deadline
        self._pause = anyio.CancelScope()
        self.interruption: Stop | Settlement | None = None
        # Set once the job has folders to measure.
        self.quota: DiskQuota | None = None
        self._typed: deque[str] = deque()
        self._line_came = anyio.Event()

    @asynccontextmanager
    async def over_work(self) -> AsyncIterator[None]:
        async def interrupt_at(cause: Callable[[], Awaitable[Stop | Settlement]]) -> None:
            found = await cause()
            self.interruption = self.interruption or found
            work.cancel()

        causes: list[Callable[[], Awaitable[Stop | Settlement]]] = [self._stop, self._breach, self._dismissal]
        with anyio.CancelScope() as work:
            async with watched_after(WATCH_AFTER_SECS, *(partial(interrupt_at, cause) for cause in causes)):
                yield

    @asynccontextmanager
    async def over_tidying(self, seconds: float) -> AsyncIterator[None]:
        """The block has `seconds` more once the job has been told to stop."""

        async def cut_short() -> None:
            if not isinstance(self.interruption, Stop):
                await self._stop()
            await anyio.sleep(seconds)
            tidying.cancel()

        with anyio.CancelScope() as tidying:
            async with watched_after(WATCH_AFTER_SECS, cut_short):
                yield

    async def typed_line(self) -> str:
        """The next line that the caller sent for the job's terminal."""
        while not self._typed:
            self._line_came = anyio.Event()
            await self._line_came.wait()
        return self._typed.popleft()

    async def _stop(self) -> Stop:
        clock = self._clock
        while True:
            with clock.until(min(self._ends_at(), clock.now() + self._spec.heartbeat_secs)) as self._pause:
                return await self._host.stop_requested()
            if clock.now() - self._ends_at() > _LATE_SECS:
                await anyio.sleep(_CATCH_UP_SECS)
            if self._deadline and clock.now() >= self._ends_at():
                return self._deadline[1]
            self._trace.write("turn/heartbeat", running_ms=round((clock.now() - self._started) * 1000))
            self._host.emit(Heartbeat())

    def _ends_at(self) -> float:
        return self._started + self._deadline[0] if self._deadline else math.inf

    async def _dismissal(self) -> Settlement:
        while True:
            match await self._host.next_steering():
                case Dismissed():
                    return _DISMISSED
                case Typed(line):
                    self._typed.append(line)
                    self._line_came.set()
                case Extended(deadline):
                    self._deadline = deadline
                    self._trace.write("deadline_extended", deadline_secs=round(deadline[0], 3))
                    self._pause.cancel()

    async def _breach(self) -> Settlement:
        while not self.quota:
            await anyio.sleep(WATCH_AFTER_SECS)
        return await self.quota.breach(self._machine)
