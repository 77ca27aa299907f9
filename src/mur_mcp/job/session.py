"""What a capsule has to work with while its job runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mur_mcp.config.capsule import Capsule
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobHost, JobSpec
from mur_mcp.job.settlement import Settlement
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.output_log import OutputLog
from mur_mcp.records.trace import Trace
from mur_mcp.sandbox import Sandbox

if TYPE_CHECKING:
    from mur_mcp.models import Message


@dataclass
class Totals:
    """What a job has used, its sub-capsules included."""

    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    shell_calls: int = 0

    def as_fields(self) -> dict[str, int]:
        return {f"total_{name}": count for name, count in vars(self).items()}


@dataclass(frozen=True)
class HookEffects:
    """What the hooks of an event asked for."""

    replace_context: "list[Message] | None" = None
    reopen_task: str | None = None


@dataclass
class Session:
    """One capsule at work in a job: its sandbox, its records and its way back to the run."""

    spec: JobSpec
    # The spec's capsule, or a sub-capsule of it.
    capsule: Capsule
    host: JobHost
    machine: Machine
    folder: JobFolder
    trace: Trace
    sandbox: Sandbox
    output: OutputLog
    # These two are handed in, since what they run needs a Session in turn.
    run_task: "Callable[[Session, str], Awaitable[Settlement]]"
    fire_hooks: "Callable[[Session, str, Mapping[str, object]], Awaitable[HookEffects]]"
    typed_line: Callable[[], Awaitable[str]]
    totals: Totals = field(default_factory=Totals)

    @property
    def nested(self) -> bool:
        return self.capsule is not self.spec.capsule

    async def fire(self, event: str, **fields: object) -> HookEffects:
        """Tells the capsule's lifecycle hooks of an event."""
        return await self.fire_hooks(self, event, fields) if self.capsule.has_hooks else HookEffects()
