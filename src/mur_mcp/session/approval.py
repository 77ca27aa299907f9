"""Tool policy: allow, ask a person, or deny."""

import json
import shlex
from typing import Any

from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import Refusal
from mur_mcp.session.seam import Question
from mur_mcp.session.session import Session


def allow_command(name: str, tool: str) -> str:
    return f"mur-mcp agent perm tool-allow {name} {shlex.quote(tool)}"


def refuse_if_denied(capsule: Capsule, tool: str) -> None:
    if capsule.policy(tool) == "deny":
        remedy = f"the operator can allow it: {allow_command(capsule.name, tool)}"
        raise Refusal(f"{capsule.name} may not use {tool}", remedy)


async def authorize(session: Session, tool: str, arguments: dict[str, Any]) -> None:
    """Returns once the call may go ahead, or raises a Refusal."""
    capsule = session.capsule
    refuse_if_denied(capsule, tool)
    if capsule.policy(tool) == "allow" or session.spec.auto_approve:
        return
    question = Question("approval", f"{capsule.name} wants to call {tool} with {json.dumps(arguments)}")
    session.trace.write("approval_requested", tool_name=tool)
    answer = await session.host.ask(question)
    session.trace.write("approval_answered", tool_name=tool, approved=answer.approved)
    if not answer.approved:
        raise Refusal(f"a person denied this call to {tool}", answer.text or "go on without it")
