"""A run that this process owns: its queue, its running jobs and its budget."""

import json
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from mur_mcp.errors import MurError
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.scheduling.budget import ProgressWatch, Purse
from mur_mcp.runs.scheduling.seat import Seat
from mur_mcp.runs.store.reader import UNFINISHED, JobRecord, job_folder
from mur_mcp.runs.store.writer import Ledger
from mur_mcp.session.clock import Clock
from mur_mcp.session.seam import JobSpec
from mur_mcp.session.settlement import Settlement, Stop, StopReason
from mur_mcp.session.workspace.worktree import Snapshot, Worktree, WorktreePlan

_MAX_WARNINGS = 50
# Starting a job costs more than answering a call. So calls get a turn before a run's first job, which lets
# its handle out, and before each job that joins a crowd.
_CALLERS_FIRST_SECS, _CROWD = 0.002, 32

log = logging.getLogger(__name__)


class Order(NamedTuple):
    """A job that waits for its turn."""

    number: int
    agent: str
    task: str
    cwd: str | None = None
    message: str | None = None
    spent_usd: float = 0
    iterations: int = 0
    base: Snapshot | None = None
    env: tuple[tuple[str, str], ...] = ()

    @classmethod
    def again(cls, job: JobRecord, message: str | None, base: Snapshot | None = None) -> "Order":
        return cls(job.job, job.agent, job.task, job.cwd, message, job.cost_usd, job.iterations, base)


@dataclass(frozen=True)
class Shared:
    """What a fleet's members have in common, in place of a folder and bounds of their own."""

    cwd: Path
    cwd_is_callers: bool
    worktree: Worktree | None
    watch: ProgressWatch
    ends_at: float | None


class Signal:
    """Wakes whoever is waiting at the moment."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def set(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


@dataclass(eq=False)
class LiveRun:
    plan: Plan
    ledger: Ledger
    folder: Path
    purse: Purse
    clock: Clock
    # The server's own cap. A run queues for one slot at a time, so runs take turns.
    slots: anyio.CapacityLimiter
    # Wakes the callers that wait on this run.
    ring: Callable[[], None]
    run_child: Callable[[Seat, str, str | None, Path], Awaitable[str]]
    # The job that started this run, if an agent did.
    launcher: Seat | None = None

    def __post_init__(self) -> None:
        self.seats: dict[int, Seat] = {}
        self.queue: OrderedDict[int, Order] = OrderedDict()
        self.stop: Stop | None = None
        self.shared: Shared | None = None
        self.posts: list[tuple[str, str]] = []
        self.warnings = list(self.plan.warnings)
        self.closed = False
        self.ended = anyio.Event()
        self._changed = Signal()
        self._queueing = anyio.CancelScope()
        self._last_heartbeat = 0.0

    @property
    def id(self) -> str:
        return self.plan.run_id

    def branch(self, suffix: object) -> str:
        return f"mur-mcp/{self.id.replace('.', '-')}-{self.folder.name[-4:]}/{suffix}"

    def stop_for(self, reason: StopReason, job: int | None = None) -> Stop:
        return Stop(reason, f"resume it: {resume_call(self.plan.request.via, self.id, job)}")

    def submit(self, order: Order) -> None:
        self.queue[order.number] = order
        if self.stop:
            self.halt(self.stop)
        self._changed.set()

    async def until_ended(self, number: int) -> None:
        while number in self.queue or number in self.seats:
            await self._changed.wait()

    async def until_idle(self) -> None:
        while self.queue or self.seats:
            await self._changed.wait()

    def halt(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self.queue.clear()
        self.ledger.stop_jobs(self.stop, ["queued"])
        for seat in self.seats.values():
            seat.request_stop(self.stop)
        self._queueing.cancel()
        self._changed.set()

    def cancel_job(self, number: int) -> None:
        stop = self.stop_for("cancelled", number)
        if self.queue.pop(number, None):
            self.ledger.stop_jobs(stop, ["queued"], number)
            self._changed.set()
        elif number in self.seats:
            self.seats[number].request_stop(stop)

    def abandon(self) -> None:
        """Records a server's exit at once, since there may be no time to hear from each job."""
        self.halt(self.stop_for("server_exit"))
        assert self.stop
        self.ledger.stop_jobs(self.stop, UNFINISHED)
        self.ledger.settle_run(Settlement.stopped(self.stop) if self.plan.fleet else None, self.ring)

    def warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(text)
            self.ledger.set_run(self.ring, warnings=json.dumps(self.warnings))

    def post(self, sender: str, text: str) -> None:
        self.posts.append((sender, text))
        self.ledger.say("message", sender, text)

    def heartbeat(self) -> None:
        """However many jobs beat, a waiting caller hears about one for each interval."""
        now = self.clock.now()
        if now - self._last_heartbeat >= self.plan.catalog.settings.runs.heartbeat_interval_secs / 2:
            self._last_heartbeat = now
            self.ring()

    async def drive(self, body: Callable[[], Awaitable[Settlement | None]]) -> None:
        """Runs jobs while `body` lasts, and settles the run as it says, or else as its jobs ended."""
        try:
            async with anyio.create_task_group() as jobs:
                jobs.start_soon(self._launch, jobs)
                ending = await body()
                self.closed = True
                jobs.cancel_scope.cancel()
        except Exception as error:
            log.exception("run %s failed", self.id)
            ending = Settlement.failed(MurError("E-RUN-099", repr(error), "report it with the server's log"))
            self.closed = True
            self.ledger.stop_jobs(self.stop_for("cancelled"), UNFINISHED)
        self.ledger.settle_run(ending, self._announce_end)

    def _announce_end(self) -> None:
        self.ended.set()
        self.ring()

    async def _launch(self, jobs: TaskGroup) -> None:
        with self._queueing:
            await anyio.sleep(_CALLERS_FIRST_SECS)
            while True:
                while not self.queue or len(self.seats) >= self.plan.request.max_concurrency:
                    await self._changed.wait()
                if self.slots.borrowed_tokens >= _CROWD:
                    await anyio.sleep(_CALLERS_FIRST_SECS)
                await self.slots.acquire_on_behalf_of(slot := object())
                if self.queue:
                    seat = self._seat(self.queue.popitem(last=False)[1], slot)
                    self.seats[seat.number] = seat
                    self.ledger.start_job(seat.number, seat.spec.deadline[0] if seat.spec.deadline else None)
                    jobs.start_soon(self._occupy, seat)
                else:
                    self.slots.release_on_behalf_of(slot)

    async def _occupy(self, seat: Seat) -> None:
        try:
            await self.plan.executor.run(seat.spec, seat)
        finally:
            seat.release_slot()
        ending = seat.settlement
        assert ending
        del self.seats[seat.number]
        # Only a cancel's wait, or one that may now find the run blocked, cares about a single job.
        awaited = seat.stop or any(other.pending for other in self.seats.values())
        self.ledger.settle_job(seat.number, ending, self.ring if awaited else None)
        self._changed.set()

    def _seat(self, order: Order, slot: object) -> Seat:
        plan, shared = self.plan, self.shared
        capsule, bounds = plan.capsules[order.agent], plan.bounds[order.agent]
        seconds, cwd = bounds.deadline.value, plan.cwds[order.cwd] if order.cwd else None
        worktree: WorktreePlan | Worktree | None = None
        if shared:
            seconds = shared.ends_at and shared.ends_at - self.clock.now()
            cwd, worktree = shared.cwd, shared.worktree
        elif plan.request.isolation == "worktree":
            worktree = WorktreePlan(
                f"{self.folder.name}-{self.ledger.attempt}", self.branch(order.number), order.base
            )
        spec = JobSpec(
            capsule=capsule,
            task=order.task,
            folder=job_folder(self.folder, order.number).root,
            resume_with=resume_call(plan.request.via, self.id, None if shared else order.number),
            heartbeat_secs=plan.catalog.settings.runs.heartbeat_interval_secs,
            deadline=None if seconds is None else (seconds, Stop.at(bounds.deadline)),
            cwd=cwd,
            cwd_is_callers=shared.cwd_is_callers if shared else True,
            worktree=worktree,
            secrets=plan.secrets,
            auto_approve=plan.request.yes,
            in_fleet=bool(shared),
            env=order.env,
            message=order.message,
            iterations=order.iterations,
        )
        watch = shared.watch if shared else ProgressWatch(bounds.stuck, self.clock, self.warn)
        return Seat(
            self, order.number, spec, Purse(plan.job_cost(capsule), order.spent_usd, self.purse), watch, slot
        )
