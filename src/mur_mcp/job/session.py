"""What a runner is given to do one capsule's task, and its way to ask a person."""

import json
import math
import os
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import Refusal
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobHost, JobSpec, Noted, Question, Settlement
from mur_mcp.records.folder import JobFolder, Trace
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import one_line
from mur_mcp.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from mur_mcp.models.messages import Message

_REFUSALS_SHOWN = 10
_REFUSERS = {"person": "a person", "client": "the MCP client", "caller": "the caller"}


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


class CallRefused(Refusal):
    """The policy, or whoever was asked, said no. It is in the job's status already."""


def allow_command(name: str, tool: str) -> str:
    return f"mur-mcp agent perm tool-allow {name} {shlex.quote(tool)}"


def refuse_if_denied(capsule: Capsule, tool: str) -> None:
    if capsule.policy(tool) == "deny":
        remedy = f"the operator can allow it: {allow_command(capsule.name, tool)}"
        raise Refusal(f"{capsule.name} may not use {tool}", remedy)


@dataclass(frozen=True)
class Approvals:
    """One capsule's tool policy at work: it allows a call, asks a person, or refuses it.

    Refusals are kept in a file of the job's, so that its status lists those of earlier attempts too.
    """

    capsule: Capsule
    host: JobHost
    trace: Trace
    refusals_file: Path
    auto_approve: bool

    async def authorize(self, tool: str, arguments: dict[str, Any]) -> None:
        """Returns once the call may go ahead, or raises CallRefused."""
        try:
            refuse_if_denied(self.capsule, tool)
        except Refusal as refusal:
            self.note_refusal(tool, "the tool policy")
            raise CallRefused(refusal.what, refusal.remedy) from None
        if self.capsule.policy(tool) == "allow" or self.auto_approve:
            return
        self.trace.write("approval_requested", tool_name=tool)
        text = f"{self.capsule.name} wants to call {tool} with {json.dumps(arguments)}"
        answer = await self.host.ask(Question("approval", text, tool, arguments))
        self.trace.write("approval_answered", tool_name=tool, approved=answer.approved, by=answer.by)
        if not answer.approved:
            self.note_refusal(tool, who := _REFUSERS[answer.by])
            raise CallRefused(f"{who} denied this call to {tool}", answer.text or "go on without it")

    def note_refusal(self, tool: str, by: str) -> None:
        lines = dict.fromkeys([*self._refusals(), f"{one_line(tool, 100)}: refused by {by}"])
        self.refusals_file.write_text("\n".join(lines), "utf-8")
        self.show_refusals()

    def show_refusals(self) -> None:
        if lines := self._refusals():
            more = [f"and {len(lines) - _REFUSALS_SHOWN} more"] if len(lines) > _REFUSALS_SHOWN else []
            self.host.emit(Noted(refused_calls=(*lines[:_REFUSALS_SHOWN], *more)))

    def _refusals(self) -> list[str]:
        return self.refusals_file.read_text("utf-8").splitlines() if self.refusals_file.exists() else []


@dataclass
class Session:
    """One capsule at work in a job: its sandbox, its records and its way back to the run.

    Only a runner's entry function takes it, and hands on the parts that its helpers need.
    """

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

    @property
    def approvals(self) -> Approvals:
        refusals = self.folder.result.with_name("refused-calls.txt")
        return Approvals(self.capsule, self.host, self.trace, refusals, self.spec.auto_approve)

    async def request_input(self, prompt: str) -> str:
        timeout, clock = self.capsule.manifest.lifecycle.input_timeout_secs, self.machine.clock
        with clock.until(clock.now() + (timeout or math.inf)):
            return (await self.host.ask(Question("input", prompt[:100_000]))).text
        return f"Nobody answered within {timeout:g}s; go on without an answer."


def with_its_programs(capsule: Capsule) -> Capabilities:
    """Its capabilities, with leave to read the paths on the command lines of its CLI and MCP servers."""
    grants = capsule.manifest.capabilities
    if not (paths := tuple(dict.fromkeys(_program_paths(capsule)))):
        return grants
    files = grants.filesystem.model_copy(update={"read": grants.filesystem.read + paths})
    return grants.model_copy(update={"filesystem": files})


def _program_paths(capsule: Capsule) -> Iterator[str]:
    words = [word for model in capsule.models if isinstance(model, CliModel) for word in model.args]
    for server in (server for server in capsule.mcp_servers.values() if server.command):
        split = (server.parts("args", word) for word in (server.command or "", *server.args))
        words += [text for text, *secrets in split if not secrets]
    for path in (Path(word) for word in words if os.path.isabs(word) and os.path.exists(word)):
        environment = path.parent.parent
        yield str(environment if (environment / "pyvenv.cfg").is_file() else path)
    for child in capsule.children:
        yield from _program_paths(child)


def own_files(capsule: Capsule, folder: JobFolder) -> list[Path]:
    """An agent's full command logs, and the artifacts of the capsule and its sub-capsules."""
    files = [folder.logs] if capsule.kind == "agent" else []
    files += [
        artifact.folder
        for artifact in capsule.artifacts
        if artifact.manifest.native or artifact.role == "skill"
    ]
    return files + [file for child in capsule.children for file in own_files(child, folder)]
