"""One attempt at a job: what it is to do, what it draws on, and the host that it talks to while it runs."""

import json
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import anyio

from mur_mcp.config.limits import Bound
from mur_mcp.errors import MurError
from mur_mcp.job import seam
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Acted, Answer, JobSpec, Question, Settlement, Steering, Stop, Stopped, StopReason
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobRequest, Via, readiness, resume_call
from mur_mcp.runs.scheduling.state_machine import Event, Move, Reported, Submission
from mur_mcp.runs.store import JobRecord, RunWriter, job_folder
from mur_mcp.runs.store.records import Facts, shared_tmp
from mur_mcp.workspace.changes import Changes
from mur_mcp.workspace.workspace import InPlace, Isolated, Place, Scratch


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


class Orders:
    """What a running job has been told, until its session asks. Of several stops, the first counts."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self._steering: deque[Steering] = deque()
        self._changed = Signal()

    def tell(self, order: Stop | Steering) -> None:
        if isinstance(order, Stop):
            self.stop = self.stop or order
        else:
            self._steering.append(order)
        self._changed.set()

    async def stop_requested(self) -> Stop:
        while not self.stop:
            await self._changed.wait()
        return self.stop

    async def next_steering(self) -> Steering:
        while not self._steering:
            await self._changed.wait()
        return self._steering.popleft()


class Slot:
    """One job's place under the server's cap. Taking or releasing it twice does no harm."""

    def __init__(self, slots: anyio.CapacityLimiter) -> None:
        self._slots = slots
        self._held: object | None = None

    async def take(self) -> None:
        if self._held is None:
            await self._slots.acquire_on_behalf_of(token := object())
            self._keep(token)

    def take_if_free(self) -> None:
        with suppress(anyio.WouldBlock):
            self._slots.acquire_on_behalf_of_nowait(token := object())
            self._keep(token)

    def release(self) -> None:
        if self._held is not None:
            self._slots.release_on_behalf_of(self._held)
            self._held = None

    def _keep(self, token: object) -> None:
        self.release()
        self._held = token


class Budget:
    """What a job or a run has spent. It also draws on its launcher's budget, so no cap is ever fresh."""

    def __init__(self, bound: Bound | None, spent: float, launcher: "Budget | None") -> None:
        self.bound, self.spent, self._launcher = bound, spent, launcher

    def _caps(self) -> Iterator[tuple[float, Bound]]:
        if self.bound and self.bound.value is not None:
            yield self.bound.value - self.spent, self.bound
        if self._launcher:
            yield from self._launcher._caps()

    def require_funds(self) -> float | None:
        """The dollars left under the tightest cap, if there is one."""
        left, bound = min(self._caps(), key=lambda cap: cap[0], default=(None, None))
        if bound and left is not None and left <= 1e-12:
            raise Stopped(Stop.at(bound))
        return left


class ProgressWatch:
    """Stops an agent, or a fleet, that has made no progress for its `stuck` bound."""

    def __init__(self, bound: Bound, clock: Clock, warn: Callable[[str], None]) -> None:
        self._bound, self._clock, self._warn = bound, clock, warn
        # Starts with the first look, so that setting a job up is not held against it.
        self.last_progress: float | None = None
        self._last_calls: dict[str, frozenset[str]] = {}

    def progress(self) -> None:
        self.last_progress = self._clock.now()

    def saw(self, agent: str, acted: Acted) -> None:
        if acted.advanced or not acted.calls <= self._last_calls.get(agent, frozenset()):
            self.progress()
        if acted.calls:
            self._last_calls[agent] = acted.calls

    def require_progress(self) -> None:
        bound = self._bound
        self.last_progress = self.last_progress or self._clock.now()
        if bound.value is None or self._clock.now() - self.last_progress < bound.value:
            return
        if not bound.warns_only:
            raise Stopped(Stop.at(bound))
        self._warn(f"⚠ no progress for {bound.show()} — it may be stuck; Ctrl-C cancels it")


_MAX_WARNINGS = 50


def stop_for(reason: StopReason, via: Via, run_id: str, job: int | None = None) -> Stop:
    return Stop(reason, f"resume it: {resume_call(via, run_id, job)}")


class Rerun(NamedTuple):
    """The jobs that a resume runs again, and the caller's words for the agents among them."""

    jobs: Sequence[JobRecord]
    message: str | None


class RunReporter:
    """Names a run, records its warnings and messages, and wakes its waiting callers."""

    def __init__(
        self, plan: Plan, folder: Path, writer: RunWriter, clock: Clock, wake: Callable[[], None]
    ) -> None:
        self.run_id, self.folder, self.writer = plan.run_id, folder, writer
        # A fleet's messages, with their senders.
        self.posts: list[tuple[str, str]] = []
        self.via, self.clock, self._wake = plan.request.via, clock, wake
        self._warnings, self._planned = list[str](), plan.warnings
        self._heartbeat_secs = plan.catalog.settings.runs.heartbeat_interval_secs
        self._last_heartbeat = 0.0

    def place(self, plan: Plan, cwd: str | None, job: int | None, follows: Sequence[Path] = ()) -> Place:
        """Where a job works, or with no job, a fleet."""
        if cwd is None:
            return Scratch(shared_tmp(self.folder))
        if plan.request.isolation == "none":
            # A node's jobs do not see each other's records.
            group = None if plan.catalog.settings.executor.ray else self.folder.name
            return InPlace(plan.cwds[cwd], shared_tmp(self.folder), plan.git_folders[plan.cwds[cwd]], group)
        name = f"{self.run_id.replace('.', '-')}-{self.folder.name[-4:]}/{'fleet' if job is None else job}"
        branch = f"mur-mcp/{name}" if plan.request.isolation == "worktree" else None
        return Isolated(
            plan.cwds[cwd],
            f"{self.folder.name}-{plan.called_ns}",
            branch,
            tuple(follows),
            called_ns=plan.called_ns,
            deny=plan.denied(*plan.capsules),
        )

    def stop_for(self, reason: StopReason, job: int | None = None) -> Stop:
        return stop_for(reason, self.via, self.run_id, job)

    def notify(self) -> None:
        """Wakes the callers once they can read what has been written so far."""
        self.writer.after_commit(self._wake)

    def warn(self, text: str) -> None:
        if text not in (*self._warnings, *self._planned) and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(text)
            self.writer.set_run(warnings=json.dumps([*self._warnings, *self._planned]))
            self.notify()

    def opened(self, job: int | None, attempt: int, place: Place, record: seam.WorkspaceOpened) -> None:
        folder, in_place = str(record.folder.relative_to(self.folder)), isinstance(place, InPlace)
        self.writer.changes_opened(job, attempt, folder, record.number, record.project, in_place)

    def saved(self, folder: Path, changes: Changes) -> None:
        self.writer.changes_saved(str(folder.relative_to(self.folder)), changes)
        for text in changes.warnings:
            self.warn(text)

    def post(self, sender: str, text: str) -> None:
        self.posts.append((sender, text))
        self.writer.say("message", sender, text)

    def heartbeat(self) -> None:
        """However many jobs beat, a waiting caller hears about one for each interval."""
        if (now := self.clock.now()) - self._last_heartbeat >= self._heartbeat_secs / 2:
            self._last_heartbeat = now
            self._wake()


@dataclass(slots=True)
class QueuedJob:
    """What the next attempt at a job is to do. Its `plan` holds the authority of whoever asked for it."""

    number: int
    request: JobRequest
    plan: Plan
    after: tuple[int | str, ...] = ()
    attempt: int = 1
    # The caller's words to an agent that is resumed.
    message: str | None = None
    spent_usd: float = 0
    iterations: int = 0
    # Whether it is running again by itself, after a failure.
    is_retry: bool = False
    # Where the host reached its last attempt, if it is a service.
    ports: tuple[tuple[int, int], ...] = ()

    @classmethod
    def again(
        cls, job: JobRecord, plan: Plan, after: tuple[int | str, ...], message: str | None
    ) -> "QueuedJob":
        attempt = job.attempt + job.started
        return cls(
            job.job, job.request, plan, after, attempt, message, job.cost_usd, job.iterations, ports=job.ports
        )

    @property
    def submission(self) -> Submission:
        return Submission(self.number, self.after, bool(self.request.ready), self.plan.request.retries)

    def spec(self, run_folder: Path, place: Place) -> JobSpec:
        """For a job on its own. A batch or a fleet then adds what its jobs share."""
        plan, job = self.plan, self.request
        settings, deadline = plan.catalog.settings.runs, plan.bounds[job.agent].deadline
        cwd = plan.cwds.get(job.cwd or plan.request.cwd or "")
        return JobSpec(
            capsule=plan.capsules[job.agent],
            task=job.task,
            folder=job_folder(run_folder, self.number).root,
            resume_with=resume_call(plan.request.via, plan.run_id, None if plan.fleet else self.number),
            heartbeat_secs=settings.heartbeat_interval_secs,
            deadline=None if deadline.value is None else (deadline.value, Stop.at(deadline)),
            place=place,
            secrets=plan.secrets,
            auto_approve=plan.request.yes,
            env=(("MUR_JOB_INDEX", str(self.number)), ("MUR_JOB_NAME", job.name or "")),
            message=self.message,
            iterations=self.iterations,
            ready=readiness(job.ready) if job.ready else None,
            terminal=job.terminal,
            stop_grace=settings.stop_grace,
            published=self.ports,
            environ=plan.environ,
            grants=plan.grants.granted if plan.grants else plan.request.grants,
            approval=plan.grants.question(cwd) if plan.grants else None,
        )


class RunLinks(NamedTuple):
    """The parts of its run that an attempt may use."""

    reporter: RunReporter
    budget: Budget
    handle: Callable[[Event], None]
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

    def __init__(
        self, queued: QueuedJob, spec: JobSpec, watch: ProgressWatch, slot: Slot, run: RunLinks
    ) -> None:
        super().__init__()
        self.queued, self.number, self.slot, self.run = queued, queued.number, slot, run
        self.spec, self.watch = spec, watch
        self.budget = Budget(queued.plan.job_costs.get(queued.request.agent), queued.spent_usd, run.budget)
        self.deadline = self.spec.deadline
        self.facts: Facts = {}
        self.question: OpenQuestion | None = None
        self.settlement: Settlement | None = None
        self.likeness: str | None = None
        self._began = run.reporter.clock.now()
        self._question_changed = Signal()
        # How many lines were typed and answered, and the terminal's latest words. None of this is stored.
        self._typed, self._answered, self._shown, self._terminal_changed = 0, 0, "", Signal()
        self.hung_up = False

    async def type(self, line: str, wait: float) -> str:
        """Returns what the terminal showed in answer, once it is quiet or that many seconds have passed."""
        self.tell(seam.Typed(line))
        self._typed = mine = self._typed + 1
        self._shown = "" if self._answered == mine - 1 else self._shown
        with anyio.move_on_after(wait):
            while self._answered < mine and not self.settlement:
                await self._terminal_changed.wait()
        return self._shown

    def extend(self, seconds: float, stop: Stop) -> None:
        """Gives it at least `seconds` from now."""
        total = self.run.reporter.clock.now() - self._began + seconds
        if self.deadline and total > self.deadline[0]:
            self.deadline = (total, stop)
            self.tell(seam.Extended(self.deadline))
            self.run.reporter.writer.set_job(self.number, ends_monotonic=time.monotonic() + seconds)

    def answer(self, question_id: str, answer: Answer) -> bool:
        """False if that question is no longer open."""
        if not self.question or self.question.id != question_id or self.question.answer:
            return False
        if self.question.question.grants and answer.approved and answer.by != "person":
            remedy = f"ask them to run: mur-mcp approve {self.run.reporter.run_id} --job {self.number}"
            raise MurError("E-ARG-006", "only a person can approve a grant", remedy)
        self.question.answer = answer
        self.run.handle(Reported(self.number, Move.ANSWER))
        self._question_changed.set()
        return True

    def emit(self, event: seam.Event) -> None:
        reporter = self.run.reporter
        match event:
            case Settlement():
                self.settlement = event
                self._terminal_changed.set()
            case seam.Noted():
                self._note(event)
            case seam.Heartbeat():
                reporter.heartbeat()
            case seam.Ready():
                self.run.handle(Reported(self.number, Move.READY))
            case seam.Warned(text):
                reporter.warn(text)
            case seam.WorkspaceOpened():
                reporter.opened(self.number, self.queued.attempt, self.spec.place, event)
            case seam.WorkspaceSaved(folder, changes):
                reporter.saved(folder, changes)
                self.facts |= {"ignored": changes.ignored} if changes.ignored else {}
            case _:
                self._agent_event(event)

    async def recorded(self) -> None:
        await self.run.reporter.writer.flush()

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
            ask, grants = outermost._ask_caller, self.queued.plan.grants
            answer = await (grants.decide(question, ask) if grants and question.grants else ask(question))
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
            self.run.handle(Reported(self.number, Move.ASK))
            while not asked.answer:
                await self._question_changed.wait()
            return asked.answer
        finally:
            self.question = None
            self.run.handle(Reported(self.number, Move.ANSWER))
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

    def _note(self, noted: seam.Noted) -> None:
        facts = {name: value for name, value in vars(noted).items() if value is not None}
        self._answered, self._shown = facts.pop("answers", self._answered), facts.pop("answer", self._shown)
        self.hung_up = facts.pop("hung_up", self.hung_up)
        self._terminal_changed.set()
        reporter = self.run.reporter
        if ports := facts.pop("ports", None):
            self.queued.ports = ports
            reporter.writer.set_job(self.number, ports=json.dumps(ports))
        if facts:
            self.facts |= cast(Facts, facts)
            reporter.writer.set_job(self.number, facts=json.dumps(self.facts))
        if noted.wrong_port:
            reporter.writer.need_caller()
            reporter.notify()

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
