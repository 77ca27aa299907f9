"""The life of every job of a run: events in, instructions out, one table of moves, and no I/O."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain
from typing import NamedTuple

from mur_mcp.job.seam import EndState, Stop, StopReason
from mur_mcp.runs.store.records import Standstill


class State(IntEnum):
    """Where a job is in its life. Status calls UNSTARTED `queued`, and UNDER_WAY `running` or `blocked`."""

    WAITING = auto()  # for the jobs that it follows
    QUEUED = auto()  # for a slot
    RUNNING = auto()
    BLOCKED = auto()  # on an answer
    SERVING = auto()  # a service that is ready; it holds no slot
    DISMISSED = auto()  # a service that nothing needs any more, on its way out
    STOPPING = auto()
    DONE = auto()
    FAILED = auto()
    STOPPED = auto()


class Trigger(IntEnum):
    """What moves a job."""

    SUBMIT = auto()
    RELEASE = auto()  # its leaders let it start
    HOLD = auto()  # one of them no longer does
    START = auto()
    ASK = auto()
    ANSWER = auto()
    READY = auto()
    DISMISS = auto()
    STOP = auto()
    RETRY = auto()
    PASS = auto()
    FAIL = auto()
    CUT = auto()  # its attempt ended at a bound or a stop


UNSTARTED = frozenset({State.WAITING, State.QUEUED})
ENDED = frozenset({State.DONE, State.FAILED, State.STOPPED})
UNDER_WAY = frozenset(State) - UNSTARTED - ENDED

_TABLE = (
    (ENDED, Trigger.SUBMIT, State.WAITING),
    ({State.WAITING}, Trigger.RELEASE, State.QUEUED),
    ({State.QUEUED}, Trigger.HOLD, State.WAITING),
    ({State.QUEUED}, Trigger.START, State.RUNNING),
    ({State.RUNNING}, Trigger.ASK, State.BLOCKED),
    ({State.BLOCKED}, Trigger.ANSWER, State.RUNNING),
    ({State.RUNNING}, Trigger.READY, State.SERVING),
    ({State.RUNNING, State.BLOCKED, State.SERVING}, Trigger.DISMISS, State.DISMISSED),
    (UNSTARTED, Trigger.STOP, State.STOPPED),
    (UNDER_WAY - {State.STOPPING}, Trigger.STOP, State.STOPPING),
    ({State.RUNNING, State.DISMISSED, State.STOPPING}, Trigger.RETRY, State.WAITING),
    (UNDER_WAY, Trigger.PASS, State.DONE),
    (UNDER_WAY, Trigger.FAIL, State.FAILED),
    (UNDER_WAY, Trigger.CUT, State.STOPPED),
)
# A trigger that is not listed for a state changes nothing there.
TRANSITIONS = {(state, trigger): after for states, trigger, after in _TABLE for state in states}


class Submission(NamedTuple):
    """All that the state machine knows of a job."""

    job: int
    after: Sequence[int] = ()
    service: bool = False
    retries: int = 0


@dataclass(slots=True)
class Submitted:
    """Jobs to run, new or again. `ended` are jobs of an earlier owner, which they may follow."""

    jobs: Sequence[Submission]
    ended: Sequence[tuple[Submission, State]] = ()


@dataclass(slots=True)
class SlotGranted:
    """The server has room for one more job."""


@dataclass(slots=True)
class BecameReady:
    """A service is ready."""

    job: int


@dataclass(slots=True)
class Asked:
    """A job waits for an answer."""

    job: int


@dataclass(slots=True)
class Answered:
    """A job has its answer, or waits for it no longer."""

    job: int


@dataclass(slots=True)
class Ended:
    """An attempt has ended."""

    job: int
    state: EndState
    retryable: bool = False


@dataclass(slots=True)
class Cancelled:
    """One job must stop."""

    job: int
    stop: Stop


@dataclass(slots=True)
class Halted:
    """All jobs must stop, and any that are submitted later."""

    stop: Stop


Event = Submitted | SlotGranted | BecameReady | Asked | Answered | Ended | Cancelled | Halted


@dataclass(slots=True)
class Start:
    """Begin an attempt, in the slot just granted."""

    job: int


@dataclass(slots=True)
class StopJob:
    """Make an attempt end."""

    job: int
    stop: Stop


@dataclass(slots=True)
class Dismiss:
    """Stop a service in order."""

    job: int


@dataclass(slots=True)
class Drop:
    """Record that a job which had not begun is stopped."""

    job: int
    stop: Stop


@dataclass(slots=True)
class Retry:
    """Record the attempt that just ended, and make the next one ready."""

    job: int


@dataclass(slots=True)
class RecordReady:
    """Record that a service is ready, and free its slot."""

    job: int


@dataclass(slots=True)
class RecordQuestion:
    """Show a job's question."""

    job: int


@dataclass(slots=True)
class ClearQuestion:
    """Show it no longer."""

    job: int


@dataclass(slots=True)
class RecordEnd:
    """Record how an attempt ended."""

    job: int


Instruction = (
    Start | StopJob | Dismiss | Drop | Retry | RecordReady | RecordQuestion | ClearQuestion | RecordEnd
)


_ENDINGS = {"done": Trigger.PASS, "failed": Trigger.FAIL, "stopped": Trigger.CUT}


@dataclass(slots=True, eq=False)
class _Job:
    number: int
    service: bool
    state: State
    leaders: "Sequence[_Job]" = ()
    followers: "list[_Job] | None" = None
    # Leaders that do not yet let it start, and followers that have not ended.
    unmet: int = 0
    open_followers: int = 0
    retries_left: int = 0
    # Why it cannot start, once a leader has ended without passing; its own followers get the same reason.
    skip: Stop | None = None
    # What its attempt was told, while it is STOPPING.
    stop: Stop | None = None


class StateMachine:
    """Decides what starts, stops and runs again. An event costs only the links of the jobs it moves."""

    def __init__(
        self,
        max_concurrency: int,
        explain: Callable[[StopReason, int], Stop],
        *,
        fail_fast: bool = False,
        needs_success: bool = True,
    ) -> None:
        """`explain` words a stop that one job causes another. A fleet's steps follow even a failed step."""
        self._max_concurrency, self._explain = max_concurrency, explain
        self._fail_fast, self._needs_success = fail_fast, needs_success
        self._jobs: dict[int, _Job] = {}
        self._counts = dict.fromkeys(State, 0)
        self._queue: OrderedDict[int, _Job] = OrderedDict()
        self._to_review: deque[_Job] = deque()
        self._instructions: list[Instruction] = []
        self.halted: Stop | None = None

    def state(self, job: int) -> State | None:
        return self._jobs[job].state if job in self._jobs else None

    def has_followers(self, job: int) -> bool:
        return bool(self._jobs[job].followers)

    @property
    def wants_slot(self) -> bool:
        """The rule for what runs next: the job that became free first, while the run is under its cap."""
        counts = self._counts
        occupied = counts[State.RUNNING] + counts[State.BLOCKED] + counts[State.STOPPING]
        return bool(self._queue) and occupied < self._max_concurrency

    @property
    def finished(self) -> bool:
        counts = self._counts
        return counts[State.DONE] + counts[State.FAILED] + counts[State.STOPPED] == len(self._jobs)

    @property
    def standstill(self) -> Standstill | None:
        """Why nothing will happen until the caller acts."""
        counts = self._counts
        if counts[State.RUNNING] or counts[State.STOPPING] or counts[State.DISMISSED] or self.wants_slot:
            return None
        return "blocked" if counts[State.BLOCKED] else "serving" if counts[State.SERVING] else None

    def handle(self, event: Event) -> list[Instruction]:
        match event:
            case SlotGranted():
                self._start_next()
            case Ended():
                self._end(self._jobs[event.job], event)
            case Submitted(jobs, ended):
                self._submit(jobs, ended)
            case BecameReady(job):
                self._step(job, Trigger.READY, RecordReady(job))
            case Asked(job):
                self._step(job, Trigger.ASK, RecordQuestion(job))
            case Answered(job):
                self._step(job, Trigger.ANSWER, ClearQuestion(job))
            case Cancelled(job, stop) if job in self._jobs:
                self._stop(self._jobs[job], stop)
            case Halted(stop):
                self.halted = self.halted or stop
                self._stop_all(self.halted)
        self._review_all()
        instructions, self._instructions = self._instructions, []
        return instructions

    def _submit(self, jobs: Sequence[Submission], ended: Sequence[tuple[Submission, State]]) -> None:
        self._register(chain(ended, ((each, State.STOPPED) for each in jobs)))
        for each in jobs:
            job = self._jobs[each.job]
            if self._move(job, Trigger.SUBMIT):
                job.retries_left, job.skip = each.retries, None
        for each in jobs:
            self._admit(self._jobs[each.job])

    def _admit(self, job: _Job) -> None:
        """Decides the fate of a job that has just begun to wait."""
        if self.halted:
            self._stop(job, self.halted)
        elif cause := self._failed_leader(job):
            job.skip = self._skip_after(cause)
        self._to_review.append(job)

    def _register(self, jobs: Iterable[tuple[Submission, State]]) -> None:
        """Adds those that are new, as jobs that have ended."""
        new = []
        for each, state in jobs:
            if each.job not in self._jobs:
                self._jobs[each.job] = _Job(each.job, each.service, state)
                self._counts[state] += 1
                new.append(each)
        for each in new:
            job = self._jobs[each.job]
            job.leaders = tuple(self._jobs[number] for number in each.after)
            for leader in job.leaders:
                leader.followers = leader.followers or []
                leader.followers.append(job)
                job.unmet += not self._lets_followers_start(leader)

    def _start_next(self) -> None:
        if self.wants_slot:
            job = next(iter(self._queue.values()))
            self._step(job.number, Trigger.START, Start(job.number))

    def _end(self, job: _Job, event: Ended) -> None:
        retry = event.state == "failed" and event.retryable and job.retries_left > 0
        retry = retry and job.state is not State.DISMISSED and not self._failed_leader(job)
        stop, job.stop = job.stop, None
        # A service that was on its way out when one of its followers was resumed starts again.
        needed = job.state is State.DISMISSED and job.open_followers > 0
        if (needed or retry) and self._move(job, Trigger.RETRY):
            job.retries_left -= not needed
            self._instructions.append(Retry(job.number))
            if stop:  # with tries left it has not failed, whichever of its exit and the stop came first
                self._stop(job, stop)
            self._admit(job)
        elif self._move(job, _ENDINGS[event.state]):
            self._instructions.append(RecordEnd(job.number))
            if self._fail_fast and job.state is State.FAILED:
                self._review_all()
                self._stop_all(self._explain("fail_fast", job.number), spare=State.DISMISSED)

    def _stop_all(self, stop: Stop, spare: State | None = None) -> None:
        for job in self._jobs.values():
            if job.state is not spare:
                self._stop(job, stop)

    def _stop(self, job: _Job, stop: Stop) -> None:
        unstarted = job.state in UNSTARTED
        if job.state in UNDER_WAY:
            job.stop = job.stop or stop
        self._step(job.number, Trigger.STOP, (Drop if unstarted else StopJob)(job.number, stop))

    def _step(self, number: int, trigger: Trigger, instruction: Instruction) -> None:
        if self._move(self._jobs[number], trigger):
            self._instructions.append(instruction)

    def _move(self, job: _Job, trigger: Trigger) -> bool:
        """The only place where a state changes. False if the table has no such transition."""
        before, after = job.state, TRANSITIONS.get((job.state, trigger))
        if after is None:
            return False
        allowed_before = self._lets_followers_start(job)
        job.state = after
        self._counts[before] -= 1
        self._counts[after] += 1
        if before is State.QUEUED:
            del self._queue[job.number]
        elif after is State.QUEUED:
            self._queue[job.number] = job
        if job.followers:
            self._tell_followers(job, job.followers, allowed_before)
        if opened := (before in ENDED) - (after in ENDED):
            for leader in job.leaders:
                leader.open_followers += opened
                if leader.service and not leader.open_followers:
                    self._release_service(leader, job)
        return True

    def _tell_followers(self, job: _Job, followers: list[_Job], allowed_before: bool) -> None:
        change = allowed_before - self._lets_followers_start(job)
        skip = self._skip_after(job) if self._has_failed_them(job) else None
        for follower in followers if change or skip else ():
            follower.unmet += change
            if follower.state in UNSTARTED:
                follower.skip = follower.skip or skip
                self._to_review.append(follower)
        if job.state is State.SERVING:
            self._to_review.append(job)

    def _release_service(self, service: _Job, last_follower: _Job) -> None:
        if service.state in UNSTARTED:
            service.skip = service.skip or self._skip_after(last_follower)
        self._to_review.append(service)

    def _review_all(self) -> None:
        """Draws the consequences of a move, without recursion, since a chain can be 10,000 long."""
        while self._to_review:
            job = self._to_review.popleft()
            if job.state not in UNSTARTED:
                if job.service and job.followers and not job.open_followers:
                    self._step(job.number, Trigger.DISMISS, Dismiss(job.number))
            elif job.skip:
                self._stop(job, job.skip)
            else:
                self._move(job, Trigger.HOLD if job.unmet else Trigger.RELEASE)

    def _lets_followers_start(self, job: _Job) -> bool:
        if job.service:
            return job.state is State.SERVING
        return job.state is State.DONE if self._needs_success else job.state in ENDED

    def _has_failed_them(self, job: _Job) -> bool:
        return job.state in ENDED and not self._lets_followers_start(job)

    def _failed_leader(self, job: _Job) -> _Job | None:
        return next((leader for leader in job.leaders if self._has_failed_them(leader)), None)

    def _skip_after(self, job: _Job) -> Stop:
        return job.skip or self._explain("skipped", job.number)
