"""Calling a capsule's artifacts: any component, and its tools, which may also be native programs."""

import json
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import MurError
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Session
from mur_mcp.process.process import Exit
from mur_mcp.records.folder import JobFolder, Trace, elapsed_ms
from mur_mcp.records.logs import CAP_BYTES, OutputLog
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.wasm.call import CallDeadline, Export, GuestGrants, Preopen
from mur_mcp.wasm.runtime import Runtime


def work_mount(sandbox: Sandbox) -> Preopen:
    return Preopen(sandbox.cwd, ".", sandbox.whole_folder_is_writable())


@dataclass(frozen=True)
class ToolResult:
    """What a tool artifact answered."""

    # Murmur's tool-result record.
    fields: dict[str, Any]
    # A native tool's.
    exit: Exit | None = None

    @property
    def passed(self) -> bool:
        return bool(self.fields.get("status") == "passed")

    @property
    def text(self) -> str:
        fields = self.fields
        notes = ["[the tool truncated its result]"] * bool(fields.get("truncated"))
        notes += [f"[more in {fields['data_path']}]"] if fields.get("data_path") else []
        return "\n".join([str(fields.get("data") or fields.get("summary") or ""), *notes])


@dataclass(frozen=True)
class Artifacts:
    """Calls one capsule's components and tools, and puts each call on the job's record."""

    capsule: Capsule
    sandbox: Sandbox
    runtime: Runtime
    folder: JobFolder
    trace: Trace
    request_input: Callable[[str], Awaitable[str]]

    @classmethod
    def of(cls, session: Session) -> "Artifacts":
        runtime, ask = session.machine.wasm, session.request_input
        return cls(session.capsule, session.sandbox, runtime, session.folder, session.trace, ask)

    async def call(self, export: Export, arguments: Sequence[Any], grants: GuestGrants) -> Any:
        started, nested = time.monotonic(), self.capsule.kind == "script" and export.role == "tool"
        try:
            return await self.runtime.call(export, arguments, grants, nested=nested)
        except CallDeadline:
            timing = {"deadline_seconds": grants.limits.deadline_seconds, "elapsed_ms": elapsed_ms(started)}
            facts = {"component": export.name, "role": export.role, "call": export.function}
            self.trace.write("call_deadline", **facts, **timing)
            raise

    async def invoke(self, tool: Artifact, data: str | None) -> ToolResult:
        own, limits = tool.entry.capabilities, self.capsule.manifest.capabilities.limits
        sandbox = self.sandbox.narrowed(own) if own else self.sandbox
        if tool.manifest.native:
            return await _invoke_native(sandbox, tool, data, self.folder.logs)
        if own:
            least = {k: min(getattr(limits, k), getattr(own.limits, k)) for k in own.limits.model_fields_set}
            limits = limits.model_copy(update=least)
        imports = {"request-input": self.request_input}
        printed = partial(self.folder.append_log, f"tool-{tool.name}")
        grants = GuestGrants(limits, [work_mount(sandbox)], sandbox.granted_variables(), imports, printed)
        result = await self.call(Export(tool.payload, tool.name, "tool"), [{"data": data}], grants)
        if not isinstance(result, dict):
            raise MurError("E-RUN-001", f"{tool.name} did not return a tool-result")
        return ToolResult(result)


async def _invoke_native(sandbox: Sandbox, tool: Artifact, data: str | None, logs: Path) -> ToolResult:
    request = json.dumps({"data": data, "log_path": None}).encode()
    stem = logs / f"tool-{os.urandom(6).hex()}"
    with OutputLog(stem.with_suffix(".log")) as stdout, OutputLog(stem.with_suffix(".err.log")) as stderr:
        process = await sandbox.spawn([str(tool.payload)], stdin=request, split_stderr=True)
        ended = await process.pump(stdout.write, stderr.write)
        printed = stdout.head(CAP_BYTES) or stderr.head(CAP_BYTES)
    try:
        said = json.loads(printed)
        status = said["status"] if said["status"] in ("passed", "failed") else "error"
        summary, data = (
            v if isinstance(v, str | None) else json.dumps(v) for v in (said.get("summary"), said.get("data"))
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        status, summary, data = "error" if ended.code else "passed", None, printed
    fields: dict[str, Any] = {"status": status, "summary": summary, "data": data, "metadata": []}
    return ToolResult({**fields, "truncated": stdout.total > CAP_BYTES}, ended)


async def run_tool(session: Session, task: str, message: str | None = None) -> Settlement:
    tool = session.capsule.artifacts[0]
    await session.approvals.authorize(tool.name, {"data": task})
    result = await Artifacts.of(session).invoke(tool, task)
    session.output.write_text(result.text)
    failure = Settlement("failed", f"✗ failed: {tool.name} reported {result.fields.get('status')}")
    ending = Settlement.done() if result.passed else failure
    if ran := result.exit:
        return replace(ending, exit_code=ran.code, resource_limit=ran.resource_limit, advice=ran.limit_line)
    return ending
