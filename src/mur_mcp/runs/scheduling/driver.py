"""Carries out the state machine's instructions for one run, and feeds it what happens."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.limits import Bound
from mur_mcp.errors import MurError, storage_error, unwrapped
from mur_mcp.job.seam import Dismissed, JobSpec, Settlement, Stop, StopReason
from mur_mcp.records.folder import JobFolder
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import resume_call
from mur_mcp.runs.scheduling import endings
from mur_mcp.runs.scheduling import state_machine as m
from mur_mcp.runs.scheduling.attempt import (
    Budget,
    ProgressWatch,
    QueuedJob,
    RunLinks,
    RunningJob,
    RunReporter,
    Signal,
    Slot,
)
from mur_mcp.runs.scheduling.state_machine import ENDED, Move, State, StateMachine
from mur_mcp.runs.store.records import Standstill, keep_attempt

# Starting a job costs more than answering a call. So calls get a turn before a run's first job, which lets
# its handle out, and before each job that joins a crowd.
_CALLERS_FIRST_SECS, _CROWD = 0.002, 32

log = logging.getLogger(__name__)


class Workload(Protocol):
    """What submits a run's jobs: a batch or a fleet."""

    async def run(self) -> Settlement | None:
        """Returns when the run is over: with its ending, or None if it ends as its jobs did."""

    def assign(self, job: QueuedJob) -> tuple[JobSpec, ProgressWatch]:
        """Called as an attempt starts. The store already holds the endings of the jobs that it follows."""

    def ended(self, job: QueuedJob, ending: Settlement) -> None: ...

    def stopped(self, stop: Stop) -> Settlement | None:
        """What `run` would return if it were cut short now."""

    def extend(self, deadline: Bound, job: int | None) -> None:
        """Gives one job, or all that are unfinished, at least that long from now."""


class RunDriver:
    """A run that this process owns."""

    def __init__(
        self,
        plan: Plan,
        reporter: RunReporter,
        budget: Budget,
        slots: anyio.CapacityLimiter,
        run_fleet: Callable[[RunningJob, str, str | None, Path], Awaitable[str]],
        launcher: RunningJob | None,
    ) -> None:
        self.reporter, self.budget, self.launcher = reporter, budget, launcher
        self.plan, self.preparing = plan, anyio.CancelScope()
        self.names: dict[int, str | None] = {}
        self.running: dict[int, RunningJob] = {}
        # Set when it takes no more jobs, and once its ending is in the store.
        self.closed, self.ended = False, anyio.Event()
        self._machine = StateMachine(
            plan.request.max_concurrency,
            self._explain,
            fail_fast=plan.request.fail_fast,
            needs_success=not plan.fleet,
        )
        self._links = RunLinks(reporter, budget, self.handle, run_fleet, launcher)
        # The server's own cap. A run queues for one slot at a time, so runs take turns.
        self._slots, self._granted = slots, Slot(slots)
        self._writer = reporter.writer
        self._one_thread = anyio.CapacityLimiter(1)
        self._queued: dict[int, QueuedJob] = {}
        self._slot_wanted, self._finished_or_halted = Signal(), Signal()
        self._standstill: Standstill | None = None
        self._leader_unrecorded = self._failure_told = False
        self.workload: Workload
        self._attempts: TaskGroup

    @property
    def halted(self) -> Stop | None:
        return self._machine.halted

    @property
    def finished(self) -> bool:
        return self._machine.finished

    def has_ended(self, job: int) -> bool:
        return self._machine.state(job) in (*ENDED, None)

    def attempt_of(self, job: int) -> int | None:
        """None for a job that has ended."""
        queued = self.running[job].queued if job in self.running else self._queued.get(job)
        return queued.attempt if queued else None

    def restart(self, job: RunningJob, plan: Plan) -> None:
        job.queued.plan = plan
        self.handle(m.Restarted(job.number))

    def submit(self, jobs: Sequence[QueuedJob], ended: Sequence[tuple[m.Submission, State]] = ()) -> None:
        self._queued.update((job.number, job) for job in jobs)
        self._failure_told = False
        self.handle(m.Submitted([job.submission for job in jobs], ended))

    def halt(self, stop: Stop) -> None:
        self.handle(m.Cancelled(None, stop))

    def cancel_job(self, job: int) -> None:
        self.handle(m.Cancelled(job, self.reporter.stop_for("cancelled", job)))
        self.reporter.notify()

    def abandon(self) -> None:
        """Records a server's exit at once, since there may be no time to hear from each job."""
        self.halt(self.reporter.stop_for("server_exit"))
        assert self.halted
        self._writer.stop_jobs(self.halted)
        self._writer.settle_run(self.workload.stopped(self.halted))
        self.reporter.notify()

    async def until_finished(self) -> None:
        while not self._machine.finished:
            await self._finished_or_halted.wait()

    async def until_halted(self) -> Stop:
        while not self.halted:
            await self._finished_or_halted.wait()
        return self.halted

    async def drive(self) -> None:
        """Runs jobs while the workload lasts, and settles the run."""
        try:
            async with anyio.create_task_group() as self._attempts:
                self._attempts.start_soon(self._grant_slots)
                ending = await self.workload.run()
                self.closed = True
                self._attempts.cancel_scope.cancel()
        except Exception as error:
            self.closed = True
            ending = self._failure(error)
            self._writer.stop_jobs(self.reporter.stop_for("cancelled"))
        self.preparing.cancel()
        self._writer.settle_run(ending)
        self._writer.after_commit(self.ended.set)
        self.reporter.notify()

    def handle(self, event: m.Event) -> None:
        """All that one event changes lands in one commit, so a crash leaves no half of it."""
        dropped: dict[Stop, list[int]] = {}
        for move, number, stop in self._machine.handle(event):
            if stop and move is Move.DROP:
                del self._queued[number]
                dropped.setdefault(stop, []).append(number)
            elif move is Move.START:
                self._start(self._queued.pop(number))
            else:
                self._carry_out(move, self.running[number], stop)
        for stop, numbers in dropped.items():
            self._writer.stop_jobs(stop, numbers)
        if self._standstill != (standstill := self._machine.standstill):
            self._standstill = standstill
            self._writer.set_run(standstill=standstill)
            self.reporter.notify()
        if self._machine.wants_slot:
            self._slot_wanted.set()
        elif self._machine.finished or self.halted:
            self._finished_or_halted.set()

    def _carry_out(self, move: Move, job: RunningJob, stop: Stop | None) -> None:
        match move:
            case Move.PASS | Move.FAIL | Move.CUT:
                self._record_end(job)
            case Move.RETRY:
                self._record_end(job)
                self._writer.requeue([job.number])
                failed = bool(job.settlement and job.settlement.state == "failed")
                self.reporter.notify()
                self._queued[job.number] = replace(
                    job.queued, attempt=job.queued.attempt + 1, is_retry=failed
                )
            case Move.STOP | Move.DISMISS:
                job.tell(stop or Dismissed())
                if job.spec.ready:
                    self._writer.set_job(job.number, serving=False)
            case Move.READY:
                job.slot.release()
                self._writer.set_job(job.number, ready_at=time.time(), serving=True)
                self.reporter.notify()
                self._leader_unrecorded = True
            case Move.ASK if asked := job.question:
                self._writer.block_job(job.number, asked.question, asked.id)
                self.reporter.notify()
            case Move.ANSWER:
                self._writer.unblock_job(job.number)

    async def _grant_slots(self) -> None:
        await anyio.sleep(_CALLERS_FIRST_SECS)
        while True:
            while not self._machine.wants_slot:
                await self._slot_wanted.wait()
            if self._slots.borrowed_tokens >= _CROWD:
                await anyio.sleep(_CALLERS_FIRST_SECS)
            await self._granted.take()
            try:
                # No follower starts before its leader's ending would survive a crash.
                while self._leader_unrecorded:
                    self._leader_unrecorded = False
                    await self._writer.committed()
                self.handle(m.SlotGranted())
            finally:
                self._granted.release()

    def _start(self, queued: QueuedJob) -> None:
        spec, watch = self.workload.assign(queued)
        job = self.running[queued.number] = RunningJob(queued, spec, watch, self._granted, self._links)
        self._granted = Slot(self._slots)
        self._writer.start_job(
            job.number, queued.plan.request, job.deadline and job.deadline[0], spec.loopback
        )
        self._attempts.start_soon(self._attempt, job)

    async def _attempt(self, job: RunningJob) -> None:
        queued = job.queued
        try:
            if queued.attempt > 1:
                keep_attempt(JobFolder(job.spec.folder), queued.attempt - 1)
            await queued.plan.executor.run(job.spec, job)
        except Exception as error:
            job.settlement = self._failure(error)
        finally:
            job.slot.release()
        ending = job.settlement
        assert ending
        if ending.state != "done":
            examining = partial(endings.examine, ending, JobFolder(job.spec.folder).result)
            errors, job.likeness = await anyio.to_thread.run_sync(examining, limiter=self._one_thread)
            job.facts |= {"first_errors": errors} if errors else {}
        retryable = job.spec.capsule.kind == "command" and ending.exit_code is not None and not ending.error
        self.handle(m.AttemptEnded(job.number, ending.state, retryable))

    def _record_end(self, job: RunningJob) -> None:
        ending, queued, facts = job.settlement, job.queued, job.facts
        assert ending
        del self.running[job.number]
        for passing in ("activity", "url", "secret_input"):
            facts.pop(passing, None)  # type: ignore[misc]
        if ending.state == "done" and queued.is_retry:
            facts["flaky"] = True
            ending = replace(ending, card=f"✓ done, but flaky: it passed on attempt {queued.attempt}")
        self._writer.settle_job(job.number, ending, facts, job.likeness)
        self._leader_unrecorded |= self._machine.has_followers(job.number)
        self.workload.ended(queued, ending)
        first_failure = self._machine.state(job.number) is State.FAILED and not self._failure_told
        self._failure_told |= first_failure
        # Only a wait for a failure, or for this job's cancel, cares about a single job.
        if first_failure or (job.stop and not self.halted):
            self.reporter.notify()

    def _explain(self, reason: StopReason, job: int | str, failed: bool) -> Stop:
        via, how = self.reporter.via, "failed" if failed else "was stopped"
        call = resume_call(via, self.reporter.run_id)
        if isinstance(job, str):
            return Stop(
                reason, f"{job} {'failed' if failed else 'has ended'}; resume that, and then this: {call}"
            )
        call += (" --failed" if via == "cli" else " failed=true") * failed
        return Stop(reason, f"{self.names.get(job) or f'job {job}'} {how}; resume both: {call}")

    def _failure(self, error: BaseException) -> Settlement:
        error = unwrapped(error)
        if isinstance(error, OSError):
            error = storage_error(error)
        if not isinstance(error, MurError):
            log.error("run %s failed", self.reporter.run_id, exc_info=error)
            error = MurError("E-RUN-099", repr(error))
        return Settlement.failed(error)
