"""The seam between a job and whoever runs it.

A JobSpec goes in, events come out, and the last of them is a Settlement. What the job needs meanwhile it asks
of a JobHost. All but the host are plain values, so that they can cross to a cluster's node.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from mur_mcp.config.capabilities import Grants
from mur_mcp.config.capsule import Capsule
from mur_mcp.config.limits import Bound
from mur_mcp.errors import MurError
from mur_mcp.workspace.changes import Changes
from mur_mcp.workspace.workspace import Place, Scratch

EndState = Literal["done", "failed", "stopped"]
StopReason = Literal[
    "deadline",
    "stuck",
    "cost_usd",
    "stream_interrupted",
    "max_tokens",
    "max_turns",
    "iteration_ceiling",
    "cancelled",
    "server_exit",
    "skipped",
    "fail_fast",
    "no_answer",
    "refusal",
]

TRUNCATION_MARK = "[output truncated: the model stopped sending]"
_CARD_CHARS = 300


@dataclass(frozen=True)
class Stop:
    """Why work was cut short, and how to go on."""

    reason: StopReason
    remedy: str

    @classmethod
    def at(cls, bound: Bound) -> "Stop":
        return cls(bound.key, bound.remedy)

    def card(self, iterations: int) -> str:
        if self.reason == "skipped":
            return f"⚠ skipped: it did not run · {self.remedy}"
        name = (
            self.reason
            if self.reason in ("cost_usd", "max_tokens", "max_turns")
            else self.reason.replace("_", " ")
        )
        count = f" ({iterations} iterations)" if iterations else ""
        return f"⚠ stopped at {name}{count} — output may be incomplete · {self.remedy}"


class Stopped(Exception):
    """Raised where a bound bites; it becomes the job's settlement."""

    def __init__(self, stop: Stop) -> None:
        super().__init__(stop)
        self.stop = stop


@dataclass(frozen=True)
class Settlement:
    """How a job or a run ended, with the card that says so."""

    state: EndState
    card: str
    stop: Stop | None = None
    exit_code: int | None = None
    resource_limit: str | None = None
    error: str | None = None
    error_code: str | None = None
    # Our own lines for the model, shown after the job's output.
    advice: str | None = None
    iterations: int = 0
    output_bytes: int = 0

    @classmethod
    def done(cls) -> "Settlement":
        return cls("done", "✓ done")

    @classmethod
    def stopped(cls, stop: Stop, iterations: int = 0) -> "Settlement":
        return cls("stopped", stop.card(iterations), stop, iterations=iterations)

    @classmethod
    def failed(cls, error: MurError) -> "Settlement":
        what, remedy = (" ".join(part.split())[:_CARD_CHARS] for part in (error.what, error.remedy))
        return cls("failed", f"✗ failed: {what} · {remedy}", error=str(error), error_code=error.code)


@dataclass(frozen=True)
class Secrets:
    """Where model keys are kept, so that no job is given them."""

    variables: frozenset[str] = frozenset()
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Readiness:
    """What shows that a service is ready: it listens, has printed a text, answers, or passes a check."""

    port: int | None = None
    text: str | None = None
    url: str | None = None
    command: str | None = None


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
    place: Place = field(default_factory=Scratch)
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
    # Seconds between SIGTERM and SIGKILL.
    stop_grace: float = 3
    # Jobs with the same key share a private loopback. Absent: the host's.
    loopback: str | None = None
    # Each pair is a port of the job's and one of the host's. These led in to its last attempt, and do again.
    published: tuple[tuple[int, int], ...] = ()
    # These lead out of its private loopback, to another server's services.
    forwards: tuple[tuple[int, int], ...] = ()
    # Stands for the server's own environment.
    environ: Mapping[str, str] | None = None
    grants: Grants = field(default_factory=Grants)
    # What the person must approve before it starts.
    approval: "Question | None" = None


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
class WorkspaceOpened:
    """The job is about to get its files, and their record must be in the store first."""

    # Where the record lies. Jobs that share a change set name the first one's folder.
    folder: Path
    number: int
    project: Path


@dataclass(frozen=True)
class WorkspaceSaved:
    """The job's changes are safe."""

    # As in WorkspaceOpened.
    folder: Path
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
    # The files that it left in /tmp and /var/tmp, each with its path on the host.
    tmp_files: dict[str, str] | None = None
    # Each port that a service listens on, with the host's port that leads to it.
    ports: tuple[tuple[int, int], ...] | None = None
    # Says where a service listens, if that is not where it was expected.
    wrong_port: str | None = None
    # How many typed lines its terminal has answered, and what it showed for the last.
    answers: int | None = None
    answer: str | None = None
    # Its terminal does not echo, so what is typed now is a password.
    secret_input: bool | None = None
    # The command on its terminal has ended, though the job has yet to be saved.
    hung_up: bool | None = None


Event = (
    Heartbeat
    | Iterated
    | Acted
    | Spent
    | Posted
    | Warned
    | WorkspaceOpened
    | WorkspaceSaved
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
    # An approval is of a tool call, whole, or of grants for a project.
    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    grants: Grants = field(default_factory=Grants)
    project: str | None = None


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

    async def next_steering(self) -> Steering:
        """Returns each once, in order. A cancelled wait loses none."""
