"""What goes into the state machine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mur_mcp.job.seam import EndState, Stop
from mur_mcp.runs.scheduling.states import State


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
