"""What a node tells the server, beyond a job's own events."""

from dataclasses import dataclass
from typing import Any, Literal

from mur_mcp.runs.cluster.transfer import Files
from mur_mcp.session.seam import Event

Method = Literal["recorded", "permit_model_call", "ask", "run_fleet"]


@dataclass(frozen=True)
class Request:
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


Frame = Event | Request | Withdrawn | Records
