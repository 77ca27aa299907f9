"""Tool artifacts, components or native programs, for an agent, for a script or by themselves."""

import json
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mur_mcp.config.capsule import Artifact
from mur_mcp.errors import MurError
from mur_mcp.job.artifacts.calling import call_component, work_mount
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Session
from mur_mcp.records.logs import CAP_BYTES, OutputLog
from mur_mcp.sandbox import Exit, Sandbox
from mur_mcp.wasm import Grants

if TYPE_CHECKING:
    from mur_mcp.job.tool import Tool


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


async def invoke(session: Session, tool: Artifact, data: str | None) -> ToolResult:
    own = tool.entry.capabilities
    sandbox = session.sandbox.narrowed(own) if own else session.sandbox
    if tool.manifest.native:
        return await _invoke_native(session, sandbox, tool, data)
    limits = session.capsule.manifest.capabilities.limits
    if own:
        limits = limits.model_copy(
            update={k: min(getattr(limits, k), getattr(own.limits, k)) for k in own.limits.model_fields_set}
        )
    imports = {"request-input": session.request_input}
    printed = partial(session.folder.append_log, f"tool-{tool.name}")
    grants = Grants(limits, [work_mount(sandbox)], sandbox.granted_variables(), imports, printed)
    result = await call_component(session, tool.payload, tool.name, "tool", "run", [{"data": data}], grants)
    if not isinstance(result, dict):
        raise MurError("E-RUN-001", f"{tool.name} did not return a tool-result")
    return ToolResult(result)


async def _invoke_native(session: Session, sandbox: Sandbox, tool: Artifact, data: str | None) -> ToolResult:
    request, stem = (
        json.dumps({"data": data, "log_path": None}).encode(),
        session.folder.logs / f"tool-{os.urandom(6).hex()}",
    )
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
    fields: dict[str, Any] = {
        "status": status,
        "summary": summary,
        "data": data,
        "truncated": stdout.total > CAP_BYTES,
        "metadata": [],
    }
    return ToolResult(fields, ended)


async def run_tool(session: Session, task: str, message: str | None = None) -> Settlement:
    tool = session.capsule.artifacts[0]
    await session.approvals.authorize(tool.name, {"data": task})
    result = await invoke(session, tool, task)
    session.output.write_text(result.text)
    ending = (
        Settlement.done()
        if result.passed
        else Settlement("failed", f"✗ failed: {tool.name} reported {result.fields.get('status')}")
    )
    if ended := result.exit:
        return replace(
            ending, exit_code=ended.code, resource_limit=ended.resource_limit, advice=ended.limit_line
        )
    return ending


def artifact_tools(session: Session) -> list["Tool"]:
    from mur_mcp.job.tool import REPLY_BYTES, Tool, ToolFailure
    from mur_mcp.models import ToolSpec

    async def run(tool: Artifact, arguments: dict[str, Any]) -> str:
        result = await invoke(session, tool, json.dumps(arguments, ensure_ascii=False))
        if len(text := result.text) > REPLY_BYTES:
            with OutputLog(session.folder.logs / f"tool-{os.urandom(6).hex()}.log") as whole:
                whole.write_text(text)
                text = whole.clipped(REPLY_BYTES)
        text += f"\n{result.exit.limit_line}" if result.exit and result.exit.limit_line else ""
        if not result.passed:
            raise ToolFailure(f"{tool.name} reported {result.fields.get('status')}: {text}")
        return text

    def spec(tool: Artifact) -> ToolSpec:
        schema = {"type": "object", "properties": {}} | tool.manifest.input_schema
        return ToolSpec(name=tool.name, description=tool.manifest.description, input_schema=schema)

    return [Tool(spec(tool), partial(run, tool)) for tool in session.capsule.artifacts if tool.role == "tool"]
