"""What a node and the server tell each other about a job: frames one way, and orders the other."""

from dataclasses import dataclass
from typing import Any, Literal

from mur_mcp.job.seam import Event, JobSpec, Steering, Stop
from mur_mcp.runs.cluster.transfer import Files

Method = Literal["recorded", "permit_model_call", "ask", "run_fleet"]


@dataclass(frozen=True)
class HostCall:
    """A call to the job's JobHost."""

    number: int
    method: Method
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Withdrawn:
    """The job no longer waits for that request."""

    number: int


@dataclass(frozen=True)
class Records:
    """Files of the job's folder."""

    files: Files
    # Set on the last of them, if nothing stays on the node.
    are_all: bool = False


@dataclass(frozen=True)
class NewJob:
    """A job for the node."""

    spec: JobSpec
    # What its earlier attempts left.
    earlier: Files


@dataclass(frozen=True)
class HostReply:
    """What a request returned or raised."""

    number: int
    value: object


Frame = Event | HostCall | Withdrawn | Records
Order = NewJob | HostReply | Stop | Steering
