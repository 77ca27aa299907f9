"""Tools that reach beyond the agent: its caller, its fleet, sub-capsules and other fleets."""

import os
from dataclasses import replace
from functools import partial

from pydantic import Field

from mur_mcp.errors import Refusal, quoted
from mur_mcp.job.sandboxing import own_files
from mur_mcp.job.seam import Posted, Warned
from mur_mcp.job.session import Session
from mur_mcp.job.tool import REPLY_BYTES, Arguments, Tool, ToolFailure, typed_tool
from mur_mcp.records.logs import OutputLog
from mur_mcp.records.text import fenced


class _Prompt(Arguments):
    prompt: str


class _Post(Arguments):
    text: str


class _Spawn(Arguments):
    capsule: str
    task: str


class _RunFleet(Arguments):
    fleet: str
    goal: str = Field(default="", description="Empty: the fleet loops on its own goal")


def team_tools(session: Session) -> list[Tool]:
    helpers = "; ".join(
        f"{child.name} ({child.manifest.description or child.kind})" for child in session.capsule.children
    )
    return [
        typed_tool("request_input", "Ask your caller a question, and wait.", _Prompt, partial(_ask, session)),
        typed_tool("post_message", "Tell the rest of your fleet something.", _Post, partial(_post, session)),
        typed_tool(
            "spawn_capsule", f"Have one of these do a task: {helpers}", _Spawn, partial(_spawn, session)
        ),
        typed_tool(
            "fleet_run", "Run a fleet on your budget, and wait for it.", _RunFleet, partial(_fleet, session)
        ),
    ]


async def _ask(session: Session, call: _Prompt) -> str:
    return await session.request_input(call.prompt)


async def _post(session: Session, call: _Post) -> str:
    session.host.emit(Posted(call.text))
    return "Posted."


async def _spawn(session: Session, call: _Spawn) -> str:
    """The child shares this job's cgroup and budget, under both capsules' confinement."""
    children = {child.name: child for child in session.capsule.children}
    child = children.get(call.capsule)
    if child is None:
        raise Refusal(f"{quoted(call.capsule)} is not in spawn.allow", f"choose from: {', '.join(children)}")
    records = session.folder.logs / f"{child.name}-{os.urandom(4).hex()}"
    records.mkdir()
    sandbox = session.sandbox.narrowed(
        child.manifest.capabilities, read=tuple(own_files(child, session.folder))
    )
    with OutputLog(records / "result.txt") as output:
        settlement = await session.run_task(
            replace(session, capsule=child, sandbox=sandbox, output=output), call.task
        )
        report = "\n".join(
            filter(None, (settlement.card, fenced(output.clipped(REPLY_BYTES)), settlement.advice))
        )
    if settlement.stop:
        session.host.emit(Warned(f"sub-capsule {child.name}: {settlement.card}"))
    if settlement.state != "done":
        raise ToolFailure(report)
    return report


async def _fleet(session: Session, call: _RunFleet) -> str:
    return await session.host.run_fleet(call.fleet, call.goal or None, session.sandbox.cwd)
