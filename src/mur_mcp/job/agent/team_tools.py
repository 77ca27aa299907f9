"""Tools that reach beyond the agent: its caller, its fleet, other fleets, sub-capsules and artifacts."""

import json
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import Refusal, quoted
from mur_mcp.job.agent.toolbox import REPLY_BYTES, Tool, ToolFailure, clipped, typed_tool
from mur_mcp.job.artifacts.tools import Artifacts
from mur_mcp.job.seam import JobHost, Posted, Settlement
from mur_mcp.job.session import own_files
from mur_mcp.models.messages import ToolSpec
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import fenced
from mur_mcp.sandbox.sandbox import Sandbox


class _Prompt(BaseModel):
    prompt: str


class _Post(BaseModel):
    text: str


class _Spawn(BaseModel):
    capsule: str
    task: str


class _RunFleet(BaseModel):
    fleet: str
    goal: str = Field(default="", description="Empty: the fleet loops on its own goal")


def team_tools(host: JobHost, ask: Callable[[str], Awaitable[str]], cwd: Path, in_fleet: bool) -> list[Tool]:
    async def post(call: _Post) -> str:
        host.emit(Posted(call.text))
        return "Posted."

    async def run_fleet(call: _RunFleet) -> str:
        return await host.run_fleet(call.fleet, call.goal or None, cwd)

    return [
        typed_tool(
            "request_input", "Ask your caller a question, and wait.", _Prompt, lambda c: ask(c.prompt)
        ),
        *[typed_tool("post_message", "Tell the rest of your fleet something.", _Post, post)] * in_fleet,
        typed_tool("fleet_run", "Run a fleet on your budget, and wait for it.", _RunFleet, run_fleet),
    ]


def spawn_tool(
    children: Sequence[Capsule],
    sandbox: Sandbox,
    folder: JobFolder,
    warn: Callable[[str], None],
    run_child: Callable[[Capsule, Sandbox, OutputLog, str], Awaitable[Settlement]],
) -> Tool:
    """A child shares this job's cgroup and budget, under both capsules' confinement."""
    by_name = {child.name: child for child in children}

    async def spawn(call: _Spawn) -> str:
        if not (child := by_name.get(call.capsule)):
            raise Refusal(
                f"{quoted(call.capsule)} is not in spawn.allow", f"choose from: {', '.join(by_name)}"
            )
        (records := folder.logs / f"{child.name}-{os.urandom(4).hex()}").mkdir()
        confined = sandbox.narrowed(child.manifest.capabilities, read=tuple(own_files(child, folder)))
        with OutputLog(records / "result.txt") as output:
            ending = await run_child(child, confined, output, call.task)
            report = "\n".join(
                filter(None, (ending.card, fenced(output.clipped(REPLY_BYTES)), ending.advice))
            )
        if ending.stop:
            warn(f"sub-capsule {child.name}: {ending.card}")
        if ending.state != "done":
            raise ToolFailure(report)
        return report

    helpers = "; ".join(f"{child.name} ({child.manifest.description or child.kind})" for child in children)
    return typed_tool("spawn_capsule", f"Have one of these do a task: {helpers}", _Spawn, spawn)


def artifact_tools(artifacts: Artifacts) -> list[Tool]:
    async def run(tool: Artifact, arguments: dict[str, Any]) -> str:
        result = await artifacts.invoke(tool, json.dumps(arguments, ensure_ascii=False))
        text = clipped(result.text, artifacts.folder.logs)
        text += f"\n{result.exit.limit_line}" if result.exit and result.exit.limit_line else ""
        if not result.passed:
            raise ToolFailure(f"{tool.name} reported {result.fields.get('status')}: {text}")
        return text

    def spec(tool: Artifact) -> ToolSpec:
        schema = {"type": "object", "properties": {}} | tool.manifest.input_schema
        return ToolSpec(name=tool.name, description=tool.manifest.description, input_schema=schema)

    return [Tool(spec(tool), partial(run, tool)) for tool in artifacts.capsule.artifacts_of("tool")]
