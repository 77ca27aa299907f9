"""The seam between a job and whoever runs it: a spec goes in, events come out, and a JobHost answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.session.settlement import Settlement, Stop
from mur_mcp.session.workspace.worktree import Changes, Worktree, WorktreePlan


@dataclass(frozen=True)
class Secrets:
    """Where model keys are kept, so that no job is given them."""

    variables: frozenset[str] = frozenset()
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class JobSpec:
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


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Iterated:
    iterations: int


@dataclass(frozen=True)
class Acted:
    """An iteration's tool calls have ended. `advanced` says it was progress whatever the calls were."""

    calls: frozenset[str]
    advanced: bool


@dataclass(frozen=True)
class Spent:
    usd: float


@dataclass(frozen=True)
class Posted:
    text: str


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class WorktreeOpened:
    worktree: Worktree


@dataclass(frozen=True)
class WorktreeSaved:
    changes: Changes


Event = Heartbeat | Iterated | Acted | Spent | Posted | Warned | WorktreeOpened | WorktreeSaved | Settlement


@dataclass(frozen=True)
class Question:
    kind: Literal["approval", "input"]
    text: str


@dataclass(frozen=True)
class Answer:
    approved: bool
    text: str = ""


class JobHost(Protocol):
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
