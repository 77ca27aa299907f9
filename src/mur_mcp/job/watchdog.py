"""What can end a job from outside: a stop request, its deadline, a dismissal, or its folders' size."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio

from mur_mcp.event_loop import watched_after
from mur_mcp.job.machine import Clock
from mur_mcp.job.quota import DiskQuota
from mur_mcp.job.seam import Dismissed, Extended, Heartbeat, JobHost, JobSpec, Settlement, Stop, Typed
from mur_mcp.records.folder import Trace

# Most commands are over by then, and their watchers would be a good part of their cost.
WATCH_AFTER_SECS = 0.05
# A deadline seen this late passed while the server was suspended; so may the job's own end have.
_LATE_SECS, _CATCH_UP_SECS = 0.02, 0.25
_DISMISSED = Settlement("done", "✓ done: the service was stopped once its followers had ended")


class Watchdog:
    """Cancels a job's work when something ends it, and keeps the reason. It also sends heartbeats."""

    def __init__(self, spec: JobSpec, host: JobHost, clock: Clock, trace: Trace) -> None:
        self._spec, self._host, self._clock, self._trace = spec, host, clock, trace
        self._started, self._deadline = clock.now(), spec.deadline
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
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cut_short)
            yield
            group.cancel_scope.cancel()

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
        return await self.quota.breach()
