"""The life of every job of a run: events in, instructions out, one table of moves, and no I/O."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import chain
from typing import Literal, NamedTuple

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


class Move(IntEnum):
    """What changes a job's state. For each but the first three, the driver has something to do."""

    SUBMIT = auto()
    RELEASE = auto()  # its leaders let it start
    HOLD = auto()  # one of them no longer does
    START = auto()  # begin an attempt, in the slot just granted
    ASK = auto()  # show its question
    ANSWER = auto()  # show it no longer
    READY = auto()  # record that a service is ready, and free its slot
    DISMISS = auto()  # stop a service in order
    DROP = auto()  # record that a job which had not begun is stopped
    STOP = auto()  # make its attempt end
    RETRY = auto()  # record the attempt that just ended, and make the next one ready
    PASS = auto()  # record how its attempt ended, as for the next two
    FAIL = auto()
    CUT = auto()  # by a bound or a stop


UNSTARTED = frozenset({State.WAITING, State.QUEUED})
ENDED = frozenset({State.DONE, State.FAILED, State.STOPPED})
UNDER_WAY = frozenset(State) - UNSTARTED - ENDED

_TABLE = (
    (ENDED, Move.SUBMIT, State.WAITING),
    ({State.WAITING}, Move.RELEASE, State.QUEUED),
    ({State.QUEUED}, Move.HOLD, State.WAITING),
    ({State.QUEUED}, Move.START, State.RUNNING),
    ({State.RUNNING}, Move.ASK, State.BLOCKED),
    ({State.BLOCKED}, Move.ANSWER, State.RUNNING),
    ({State.RUNNING}, Move.READY, State.SERVING),
    ({State.RUNNING, State.BLOCKED, State.SERVING}, Move.DISMISS, State.DISMISSED),
    (UNSTARTED, Move.DROP, State.STOPPED),
    (UNDER_WAY - {State.STOPPING}, Move.STOP, State.STOPPING),
    ({State.RUNNING, State.DISMISSED, State.STOPPING}, Move.RETRY, State.WAITING),
    (UNDER_WAY, Move.PASS, State.DONE),
    (UNDER_WAY, Move.FAIL, State.FAILED),
    (UNDER_WAY, Move.CUT, State.STOPPED),
)
# A move that is not listed for a state changes nothing there.
TRANSITIONS = {(state, move): after for states, move, after in _TABLE for state in states}


class Submission(NamedTuple):
    """All that the state machine knows of a job."""

    job: int
    # A name stands for a job of another run, which must have been Observed.
    after: Sequence[int | str] = ()
    service: bool = False
    retries: int = 0


class Submitted(NamedTuple):
    """Jobs to run, new or again. `ended` are jobs of an earlier owner, which they may follow."""

    jobs: Sequence[Submission]
    ended: Sequence[tuple[Submission, State]] = ()


class SlotGranted(NamedTuple):
    """The server has room for one more job."""


class Reported(NamedTuple):
    """A job is ready, asks a question, or waits for the answer no longer."""

    job: int
    move: Literal[Move.READY, Move.ASK, Move.ANSWER]


class AttemptEnded(NamedTuple):
    """`retryable` says that its failure is of a kind that `retries` covers."""

    job: int
    state: EndState
    retryable: bool = False


class Cancelled(NamedTuple):
    """One job must stop. With no job, all must, and any that are submitted later."""

    job: int | None
    stop: Stop


class Restarted(NamedTuple):
    """A service that is under way must stop in order, and start again."""

    job: int


class Observed(NamedTuple):
    """A job of another run is in this state: WAITING, SERVING, or one of ENDED."""

    name: str
    service: bool
    state: State


class Held(NamedTuple):
    """Another run has begun to need a service (1), or needs it no longer (-1)."""

    job: int
    change: int


Event = Submitted | SlotGranted | Reported | AttemptEnded | Cancelled | Restarted | Observed | Held


class Instruction(NamedTuple):
    """A move for the driver to carry out. DROP and STOP come with their reason."""

    move: Move
    job: int
    stop: Stop | None = None


_ENDINGS = {"done": Move.PASS, "failed": Move.FAIL, "stopped": Move.CUT}


@dataclass(slots=True, eq=False)
class _Vertex:
    """A job in the graph."""

    number: int
    service: bool
    state: State
    leaders: "Sequence[_Vertex]" = ()
    followers: "list[_Vertex]" = field(default_factory=list)
    # Leaders that do not yet let it start, and followers that have not ended.
    unmet: int = 0
    open_followers: int = 0
    retries_left: int = 0
    # Why it cannot start, once a leader has ended without passing; its own followers get the same reason.
    skip: Stop | None = None
    # What its attempt was told, while it is STOPPING.
    stop: Stop | None = None
    restarting: bool = False
    # Set for a job of another run, which is only observed.
    outside: str | None = None


class StateMachine:
    """Decides what starts, stops and runs again. An event costs only the links of the jobs it moves."""

    def __init__(
        self,
        max_concurrency: int,
        explain: Callable[[StopReason, int | str, bool], Stop],
        *,
        fail_fast: bool = False,
        needs_success: bool = True,
    ) -> None:
        """`explain` words a stop that a job causes another, given whether it failed.

        A fleet's steps follow even a failed step, so they have no `needs_success`.
        """
        self._max_concurrency, self._explain = max_concurrency, explain
        self._fail_fast, self._needs_success = fail_fast, needs_success
        self._jobs: dict[int, _Vertex] = {}
        self._outside: dict[str, _Vertex] = {}
        self._counts = dict.fromkeys(State, 0)
        self._queue: OrderedDict[int, _Vertex] = OrderedDict()
        self._to_review: deque[_Vertex] = deque()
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
        return sum(self._counts[state] for state in ENDED) == len(self._jobs)

    @property
    def standstill(self) -> Standstill | None:
        """Why nothing will happen until the caller acts."""
        counts = self._counts
        if counts[State.RUNNING] or counts[State.STOPPING] or counts[State.DISMISSED] or self.wants_slot:
            return None
        if any(job.state is State.WAITING and job.open_followers for job in self._outside.values()):
            return None
        return "blocked" if counts[State.BLOCKED] else "serving" if counts[State.SERVING] else None

    def handle(self, event: Event) -> list[Instruction]:
        match event:
            case SlotGranted() if self.wants_slot:
                self._move(next(iter(self._queue.values())), Move.START)
            case AttemptEnded():
                self._end(self._jobs[event.job], event)
            case Submitted(jobs, ended):
                self._submit(jobs, ended)
            case Reported(job, move):
                self._move(self._jobs[job], move)
            case Cancelled(None, stop):
                self.halted = self.halted or stop
                self._stop_all(self.halted)
            case Cancelled(int(job), stop) if job in self._jobs:
                self._stop(self._jobs[job], stop)
            case Restarted(job):
                self._move(self._jobs[job], Move.DISMISS)
                self._jobs[job].restarting = self._jobs[job].state is State.DISMISSED
            case Observed():
                self._observe(event)
            case Held(job, change):
                self._jobs[job].open_followers += change
                self._to_review.append(self._jobs[job])
        self._review_all()
        instructions, self._instructions = self._instructions, []
        return instructions

    def _submit(self, jobs: Sequence[Submission], ended: Sequence[tuple[Submission, State]]) -> None:
        self._register(chain(ended, ((each, State.STOPPED) for each in jobs)))
        for each in jobs:
            job = self._jobs[each.job]
            if self._move(job, Move.SUBMIT):
                job.retries_left, job.skip = each.retries, None
        for each in jobs:
            self._admit(self._jobs[each.job])

    def _observe(self, seen: Observed) -> None:
        job = self._outside.setdefault(seen.name, _Vertex(0, seen.service, seen.state, outside=seen.name))
        allowed_before, job.state = self._lets_followers_start(job), seen.state
        self._tell_followers(job, allowed_before)

    def _admit(self, job: _Vertex) -> None:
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
                self._jobs[each.job] = _Vertex(each.job, each.service, state)
                self._counts[state] += 1
                new.append(each)
        for each in new:
            job = self._jobs[each.job]
            job.leaders = tuple(self._outside[n] if isinstance(n, str) else self._jobs[n] for n in each.after)
            for leader in job.leaders:
                leader.followers.append(job)
                job.unmet += not self._lets_followers_start(leader)

    def _end(self, job: _Vertex, event: AttemptEnded) -> None:
        retry = event.state == "failed" and event.retryable and job.retries_left > 0
        retry = retry and job.state is not State.DISMISSED and not self._failed_leader(job)
        stop, job.stop = job.stop, None
        # A service that was on its way out when one of its followers was resumed starts again.
        needed = job.state is State.DISMISSED and (job.open_followers > 0 or job.restarting)
        job.restarting = False
        if (needed or retry) and self._move(job, Move.RETRY):
            job.retries_left -= not needed
            if stop:  # with tries left it has not failed, whichever of its exit and the stop came first
                self._stop(job, stop)
            self._admit(job)
        elif self._move(job, _ENDINGS[event.state]) and self._fail_fast and job.state is State.FAILED:
            self._review_all()
            self._stop_all(self._explain("fail_fast", job.number, True), spare=State.DISMISSED)

    def _stop_all(self, stop: Stop, spare: State | None = None) -> None:
        for job in self._jobs.values():
            if job.state is not spare:
                self._stop(job, stop)

    def _stop(self, job: _Vertex, stop: Stop) -> None:
        if job.state in UNDER_WAY:
            job.stop = job.stop or stop
        self._move(job, Move.DROP if job.state in UNSTARTED else Move.STOP, stop)

    def _move(self, job: _Vertex, move: Move, stop: Stop | None = None) -> bool:
        """The only place where a state changes. False if the table has no such transition."""
        before, after = job.state, TRANSITIONS.get((job.state, move))
        if after is None:
            return False
        allowed_before = self._lets_followers_start(job)
        job.state = after
        if move >= Move.START:
            self._instructions.append(Instruction(move, job.number, stop))
        self._counts[before] -= 1
        self._counts[after] += 1
        if before is State.QUEUED:
            del self._queue[job.number]
        elif after is State.QUEUED:
            self._queue[job.number] = job
        if job.followers:
            self._tell_followers(job, allowed_before)
        if opened := (before in ENDED) - (after in ENDED):
            for leader in job.leaders:
                leader.open_followers += opened
                if leader.service and not leader.open_followers:
                    self._release_service(leader, job)
        return True

    def _tell_followers(self, job: _Vertex, allowed_before: bool) -> None:
        change = allowed_before - self._lets_followers_start(job)
        skip = self._skip_after(job) if self._has_failed_them(job) else None
        for follower in job.followers if change or skip else ():
            follower.unmet += change
            if follower.state in UNSTARTED:
                follower.skip = follower.skip or skip
                self._to_review.append(follower)
        if job.state is State.SERVING:
            self._to_review.append(job)

    def _release_service(self, service: _Vertex, last_follower: _Vertex) -> None:
        if service.state in UNSTARTED and not service.outside:
            service.skip = service.skip or self._skip_after(last_follower)
        self._to_review.append(service)

    def _review_all(self) -> None:
        """Draws the consequences of a move, without recursion, since a chain can be 10,000 long."""
        while self._to_review:
            job = self._to_review.popleft()
            if job.outside:
                continue
            if job.state not in UNSTARTED:
                if job.service and job.followers and not job.open_followers:
                    self._move(job, Move.DISMISS)
            elif job.skip:
                self._stop(job, job.skip)
            else:
                self._move(job, Move.HOLD if job.unmet else Move.RELEASE)

    def _lets_followers_start(self, job: _Vertex) -> bool:
        if job.service:
            return job.state is State.SERVING
        return job.state is State.DONE if self._needs_success else job.state in ENDED

    def _has_failed_them(self, job: _Vertex) -> bool:
        return job.state in ENDED and not self._lets_followers_start(job)

    def _failed_leader(self, job: _Vertex) -> _Vertex | None:
        return next((leader for leader in job.leaders if self._has_failed_them(leader)), None)

    def _skip_after(self, job: _Vertex) -> Stop:
        return job.skip or self._explain("skipped", job.outside or job.number, job.state is State.FAILED)
