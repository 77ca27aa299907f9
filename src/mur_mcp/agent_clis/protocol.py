"""What mur-mcp must know of an agent CLI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mur_mcp.agent_clis.events import Emit, Ended
from mur_mcp.agent_clis.state_folder import StateFolder
from mur_mcp.config.agent_clis import CliModel

# The user's files, by where the CLI looks for each in its state folder.
Files = Mapping[str, Path]


@dataclass(frozen=True)
class Launch:
    """One start of a CLI."""

    model: CliModel
    state: StateFolder
    system: str
    # The session to continue.
    resume: str | None
    max_turns: int | None
    budget_usd: float | None
    # Whether the kernel confines the job.
    confined: bool
    # The ACP kinds of tool call (`execute`, `edit`, ...) that the capsule does not simply allow.
    restricted: frozenset[str]


@dataclass(frozen=True)
class Setup:
    """How a CLI is told of its Launch."""

    env: Mapping[str, str] = field(default_factory=dict)
    # They follow `inference.args`.
    args: Sequence[str] = ()
    # For its state folder: a file of the user's to copy, or the content.
    files: Mapping[str, Path | bytes] = field(default_factory=dict)
    # The ACP session mode to choose, if the agent has it.
    mode: str | None = None


class AgentCli(Protocol):
    """A CLI keeps its state in a folder of the job's, furnished from the user's own."""

    # What to do when it is not logged in.
    sign_in: str

    def shared(self) -> Files:
        """What it may read where it lies, such as skills."""

    def logins(self) -> Files:
        """The JSON files whose tokens it refreshes."""

    def setup(self, launch: Launch) -> Setup: ...


class Transcript(Protocol):
    """Reads one run's events."""

    def take(self, event: dict[str, Any]) -> None: ...

    def catch_up(self) -> None:
        """Reports what the CLI has recorded but not printed."""

    def ending(self, stderr: str) -> Ended | None:
        """Only a result event says how it went: a rate-limited CLI can exit 0."""


class NativeCli(AgentCli, Protocol):
    """One that `transport: process` drives, by its own event format."""

    def stdin(self, launch: Launch, prompt: str) -> str: ...

    def transcript(self, launch: Launch, emit: Emit) -> Transcript: ...

    def users_session(self, session: str) -> Files:
        """A session in the user's own folder, where earlier releases had jobs keep theirs."""


def found(folder: Path, patterns: str, beneath: str = "") -> dict[str, Path]:
    """What the space-separated glob patterns match in a folder of the user's."""
    paths = (path for pattern in patterns.split() for path in folder.glob(pattern) if path.exists())
    return {str(beneath / path.relative_to(folder)): path for path in paths}
