"""An attempt under way: the host that its session talks to."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

from mur_mcp.job import seam
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Answer, JobSpec, Question, Settlement, Stop
from mur_mcp.runs.scheduling import messages
from mur_mcp.runs.scheduling.budget import Budget, ProgressWatch
from mur_mcp.runs.scheduling.queued_job import QueuedJob
from mur_mcp.runs.scheduling.reporter import RunReporter
from mur_mcp.runs.scheduling.waiting import Orders, Signal, Slot
from mur_mcp.runs.store import Facts
from mur_mcp.workspace import Changes, Worktree

# These come as an attempt ends, so they share its last write.
_MEASURED_AT_THE_END = {"cpu_seconds", "peak_memory_bytes", "killed_leftovers", "tmp_writes"}


class Assignment(NamedTuple):
    """What a batch or a fleet gives one attempt."""

    spec: JobSpec
    watch: ProgressWatch


class RunLinks(NamedTuple):
    """The parts of its run that an attempt may use."""

    reporter: RunReporter
    budget: Budget
    clock: Clock
    handle: Callable[[messages.Event], None]
    run_fleet: "Callable[[RunningJob, str, str | None, Path], Awaitable[str]]"
    # The job that started this run, if an agent did.
    launcher: "RunningJob | None"


@dataclass
class OpenQuestion:
    """A question that waits for its answer."""

    question: Question
    id: str = field(default_factory=lambda: os.urandom(6).hex())
    answer: Answer | None = None


class RunningJob(Orders):
    """The JobHost of one attempt."""

    def __init__(self, queued: QueuedJob, assignment: Assignment, slot: Slot, run: RunLinks) -> None:
        super().__init__()
        self.queued, self.number, self.slot, self.run = queued, queued.number, slot, run
        self.spec, self.watch = assignment
        self.budget = Budget(queued.plan.job_costs.get(queued.request.agent), queued.spent_usd, run.budget)
        self.worktree = self.spec.worktree if isinstance(self.spec.worktree, Worktree) else None
        self.deadline = self.spec.deadline
        self.facts: Facts = {}
        self.question: OpenQuestion | None = None
        self.settlement: Settlement | None = None
        self._began = run.clock.now()
        self._question_changed = Signal()

    def extend(self, seconds: float, stop: Stop) -> None:
        """Gives it at least `seconds` from now."""
        total = self.run.clock.now() - self._began + seconds
        if self.deadline and total > self.deadline[0]:
            self.deadline = (total, stop)
            self.tell(seam.Extended(self.deadline))
            self.run.reporter.writer.set_job(self.number, ends_monotonic=time.monotonic() + seconds)

    def answer(self, question_id: str, answer: Answer) -> bool:
        """False if that question is no longer open."""
        if not self.question or self.question.id != question_id or self.question.answer:
            return False
        self.question.answer = answer
        self.run.handle(messages.Answered(self.number))
        self._question_changed.set()
        return True

    def emit(self, event: seam.Event) -> None:
        reporter = self.run.reporter
        match event:
            case Settlement():
                self.settlement = event
            case seam.Noted():
                self._note(cast(Facts, {k: v for k, v in vars(event).items() if v is not None}))
            case seam.Heartbeat():
                reporter.heartbeat()
            case seam.Ready():
                self.run.handle(messages.BecameReady(self.number))
            case seam.Warned(text):
                reporter.warn(text)
            case seam.WorktreeOpened(worktree):
                self.worktree = worktree
                reporter.writer.workspace_opened(self.number, worktree)
            case seam.WorktreeSaved(changes):
                self._saved(changes)
            case _:
                self._agent_event(event)

    async def recorded(self) -> None:
        await self.run.reporter.writer.db.flush()

    async def permit_model_call(self) -> float | None:
        # After a question that timed out, its slot may be another job's.
        await self.slot.take()
        left = self.budget.require_funds() if self.spec.capsule.billable else None
        self.watch.require_progress()
        return left

    async def ask(self, question: Question) -> Answer:
        async with self._without_slot():
            # The caller holds only the outermost run's handle, so that is where a question must show.
            outermost = self
            while outermost.run.launcher:
                outermost = outermost.run.launcher
            answer = await outermost._ask_caller(question)
        self.watch.progress()
        return answer

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        async with self._without_slot():
            return await self.run.run_fleet(self, fleet, goal, cwd)

    async def _ask_caller(self, question: Question) -> Answer:
        while self.question:
            await self._question_changed.wait()
        self.question = asked = OpenQuestion(question)
        try:
            self.run.handle(messages.Asked(self.number))
            while not asked.answer:
                await self._question_changed.wait()
            return asked.answer
        finally:
            self.question = None
            self.run.handle(messages.Answered(self.number))
            self._question_changed.set()

    @asynccontextmanager
    async def _without_slot(self) -> AsyncIterator[None]:
        """A job that waits for a person or for children lets another run meanwhile."""
        self.slot.release()
        try:
            yield
            await self.slot.take()
        except BaseException:
            if not self.settlement:
                self.slot.take_if_free()
            raise

    def _agent_event(self, event: seam.Event) -> None:
        reporter = self.run.reporter
        match event:
            case seam.Iterated(iterations):
                reporter.writer.set_job(self.number, iterations=iterations)
            case seam.Acted():
                self.watch.saw(self.spec.capsule.name, event)
            case seam.Posted(text):
                self.watch.progress()
                reporter.post(self.spec.capsule.name, text)
            case seam.Spent(usd):
                self.budget.spent += usd
                self.run.budget.spent += usd
                reporter.writer.spend(self.number, usd)
                if self.run.launcher:
                    self.run.launcher.emit(event)

    def _note(self, facts: Facts) -> None:
        self.facts |= facts
        if not facts.keys() <= _MEASURED_AT_THE_END:
            self.run.reporter.writer.note(self.number, self.facts)

    def _saved(self, changes: Changes) -> None:
        self.run.reporter.writer.workspace_saved(self.number, changes)
        if changes.ignored:
            self.facts["ignored"] = changes.ignored
        for text in changes.warnings:
            self.run.reporter.warn(text)
