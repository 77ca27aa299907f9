"""The seam between a job and whoever runs it: a spec goes in, events come out, and a JobHost answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.job.settlement import Settlement, Stop
from mur_mcp.workspace import Changes, Worktree, WorktreePlan


@dataclass(frozen=True)
class Secrets:
    """Where model keys are kept, so that no job is given them."""

    variables: frozenset[str] = frozenset()
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Readiness:
    """What shows that a service is ready: it listens on `port`, or has printed `text`."""

    port: int | None = None
    text: str | None = None


@dataclass(frozen=True)
class JobSpec:
    """All that a machine needs to run one attempt at a job."""

    capsule: Capsule
    task: str
    folder: Path
    # The call that continues this job, for remedies.
    resume_with: str
    heartbeat_secs: float
    # Seconds from the job's start, and the stop that follows them.
    deadline: tuple[float, Stop] | None = None
    cwd: Path | None = None
    # False when `cwd` is a folder of ours, which a fleet's members share.
    cwd_is_callers: bool = True
    # A worktree to make and save, or the fleet's one, which `cwd` lies in.
    worktree: WorktreePlan | Worktree | None = None
    secrets: Secrets = Secrets()
    auto_approve: bool = False
    in_fleet: bool = False
    # Variables for its processes.
    env: tuple[tuple[str, str], ...] = ()
    # On a resumed job: the caller's words, and the iterations already made.
    message: str | None = None
    iterations: int = 0
    ready: Readiness | None = None
    terminal: bool = False
    # Set when the job's host is a SteeringHost.
    steered: bool = False
    # Seconds between SIGTERM and SIGKILL.
    stop_grace: float = 3
    # Takes the writes to /tmp of all the jobs that name it. Absent: the job has a layer of its own.
    shared_tmp: Path | None = None
    # Outside `cwd`, and needed for a commit there.
    git_folders: tuple[Path, ...] = ()
    # Jobs with the same key share a private loopback. Absent: the host's.
    loopback: str | None = None


@dataclass(frozen=True)
class Heartbeat:
    """The job is still there."""


@dataclass(frozen=True)
class Iterated:
    """An agent has had another reply from its model."""

    iterations: int


@dataclass(frozen=True)
class Acted:
    """An iteration's tool calls have ended. `advanced` says it was progress whatever the calls were."""

    calls: frozenset[str]
    advanced: bool


@dataclass(frozen=True)
class Spent:
    """A model call cost this much."""

    usd: float


@dataclass(frozen=True)
class Posted:
    """A message for the rest of the job's fleet."""

    text: str


@dataclass(frozen=True)
class Warned:
    """A line for the run's warnings."""

    text: str


@dataclass(frozen=True)
class WorktreeOpened:
    """The job is about to get this copy, which must be on record first."""

    worktree: Worktree


@dataclass(frozen=True)
class WorktreeSaved:
    """The changes in the job's copy are safe."""

    changes: Changes


@dataclass(frozen=True)
class Ready:
    """A service has met its Readiness."""


@dataclass(frozen=True)
class Noted:
    """Facts for the job's status, each under its own name there. One left as None stays as it was."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    killed_leftovers: int | None = None
    denied_hosts: tuple[str, ...] | None = None
    # The folder that holds what was written to /tmp, if anything was.
    tmp_writes: str | None = None
    # Where the host reaches a service on a private loopback.
    url: str | None = None
    # What the job is waiting for, such as an overloaded provider. Empty: nothing any more.
    activity: str | None = None
    # Tool calls that were not run, each with who refused it.
    refused_calls: tuple[str, ...] | None = None
    # What a reader must know to trust the ending.
    note: str | None = None


Event = (
    Heartbeat
    | Iterated
    | Acted
    | Spent
    | Posted
    | Warned
    | WorktreeOpened
    | WorktreeSaved
    | Ready
    | Noted
    | Settlement
)


@dataclass(frozen=True)
class Extended:
    """A new deadline, as in JobSpec."""

    deadline: tuple[float, Stop]


@dataclass(frozen=True)
class Typed:
    """A line for the job's terminal."""

    line: str


@dataclass(frozen=True)
class Dismissed:
    """A service is needed no more: it is stopped in order, and ends as done."""


Steering = Extended | Typed | Dismissed


@dataclass(frozen=True)
class Question:
    """What a job asks of its caller, or of a person."""

    kind: Literal["approval", "input"]
    text: str


@dataclass(frozen=True)
class Answer:
    """The reply to a Question."""

    approved: bool
    text: str = ""
    # A client that answers for itself is not a person.
    by: Literal["person", "client", "caller"] = "person"


class JobHost(Protocol):
    """Whoever runs a job: it takes its events, and answers its requests."""

    def emit(self, event: Event) -> None:
        """Takes the job's next event; the last is its Settlement."""

    async def recorded(self) -> None:
        """Returns once the events so far would survive a crash."""

    async def stop_requested(self) -> Stop:
        """Returns when the job must end."""

    async def permit_model_call(self) -> float | None:
        """Returns the dollars left, if capped. Raises Stopped when they are spent or the work is stuck."""

    async def ask(self, question: Question) -> Answer: ...

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        """Runs a fleet on what is left of this job's budget, and returns its report."""


class SteeringHost(JobHost, Protocol):
    """The host of a job whose spec is `steered`."""

    async def next_steering(self) -> Steering:
        """Returns each once, in order. A cancelled wait loses none."""
