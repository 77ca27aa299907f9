"""A running job's place in its run: the JobHost that its session talks to."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from mur_mcp.runs.scheduling.budget import ProgressWatch, Purse
from mur_mcp.session.seam import (
    Acted,
    Answer,
    Event,
    Heartbeat,
    Iterated,
    JobSpec,
    Posted,
    Question,
    Spent,
    Warned,
    WorktreeOpened,
    WorktreeSaved,
)
from mur_mcp.session.settlement import Settlement, Stop
from mur_mcp.session.workspace.worktree import Worktree

if TYPE_CHECKING:
    from mur_mcp.runs.scheduling.live_run import LiveRun


@dataclass
class _Pending:
    id: str = field(default_factory=lambda: os.urandom(6).hex())
    answered: anyio.Event = field(default_factory=anyio.Event)
    answer: Answer | None = None


class Seat:
    def __init__(
        self, run: "LiveRun", number: int, spec: JobSpec, purse: Purse, watch: ProgressWatch, slot: object
    ):
        self.run, self.number, self.spec, self.purse, self.watch = run, number, spec, purse, watch
        self.settlement: Settlement | None = None
        self.stop: Stop | None = None
        self.worktree = spec.worktree if isinstance(spec.worktree, Worktree) else None
        self.pending: _Pending | None = None
        self._slot, self._has_slot = slot, True
        self._stopped = anyio.Event()
        self._asking: anyio.Lock | None = None

    def request_stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self._stopped.set()

    def answer(self, question_id: str, answer: Answer) -> bool:
        """False if that question is no longer open."""
        if not self.pending or self.pending.id != question_id or self.pending.answer:
            return False
        self.pending.answer = answer
        self.pending.answered.set()
        return True

    def release_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self.run.slots.release_on_behalf_of(self._slot)

    def emit(self, event: Event) -> None:
        run, ledger = self.run, self.run.ledger
        match event:
            case Settlement():
                self.settlement = event
            case Heartbeat():
                run.heartbeat()
            case Iterated(iterations):
                ledger.set_jobs("job = ?", self.number, iterations=iterations)
            case Acted():
                self.watch.saw(self.spec.capsule.name, event)
            case Spent(usd):
                self._spend(usd)
            case Posted(text):
                self.watch.progress()
                run.post(self.spec.capsule.name, text)
            case Warned(text):
                run.warn(text)
            case WorktreeOpened(worktree):
                self.worktree = worktree
                ledger.worktree_opened(self.number, worktree)
            case WorktreeSaved(changes):
                ledger.worktree_saved(self.number, changes)

    async def recorded(self) -> None:
        await self.run.ledger.db.flush()

    async def stop_requested(self) -> Stop:
        await self._stopped.wait()
        assert self.stop
        return self.stop

    async def permit_model_call(self) -> float | None:
        left = self.purse.require_funds() if self.spec.capsule.billable else None
        self.watch.require_progress()
        return left

    async def ask(self, question: Question) -> Answer:
        self._asking = self._asking or anyio.Lock()
        async with self._asking, self._standing_aside():
            # The caller holds only the outermost run's handle, so that is where a question must show.
            answer = await (
                self.run.launcher.ask(question) if self.run.launcher else self._ask_caller(question)
            )
        self.watch.progress()
        return answer

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        async with self._standing_aside():
            return await self.run.run_child(self, fleet, goal, cwd)

    async def _ask_caller(self, question: Question) -> Answer:
        self.pending = pending = _Pending()
        self.run.ledger.block_job(self.number, question.kind, question.text, pending.id, self.run.ring)
        try:
            await pending.answered.wait()
        finally:
            self.pending = None
            self.run.ledger.unblock_job(self.number)
        assert pending.answer
        return pending.answer

    @asynccontextmanager
    async def _standing_aside(self) -> AsyncIterator[None]:
        """A job that waits for a person or for children lets another run meanwhile."""
        had_slot = self._has_slot
        self.release_slot()
        try:
            yield
        finally:
            if had_slot:
                await self.run.slots.acquire_on_behalf_of(self._slot)
                self._has_slot = True

    def _spend(self, usd: float) -> None:
        self.purse.spent += usd
        self.run.purse.spent += usd
        self.run.ledger.spend(self.number, usd)
        if self.run.launcher:
            self.run.launcher.emit(Spent(usd))
