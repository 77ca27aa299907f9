"""Tool policy: allow, ask a person, or deny."""

import json
import shlex
from pathlib import Path
from typing import Any

from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import Refusal
from mur_mcp.job.seam import Noted, Question
from mur_mcp.job.session import Session
from mur_mcp.records.fence import one_line

_REFUSALS_SHOWN = 10
_REFUSERS = {"person": "a person", "client": "the MCP client", "caller": "the caller"}


class CallRefused(Refusal):
    """The policy, or whoever was asked, said no. It is in the job's status already."""


def allow_command(name: str, tool: str) -> str:
    return f"mur-mcp agent perm tool-allow {name} {shlex.quote(tool)}"


def refuse_if_denied(capsule: Capsule, tool: str) -> None:
    if capsule.policy(tool) == "deny":
        remedy = f"the operator can allow it: {allow_command(capsule.name, tool)}"
        raise Refusal(f"{capsule.name} may not use {tool}", remedy)


def note_refusal(session: Session, tool: str, by: str) -> None:
    lines = dict.fromkeys([*_refusals(session), f"{one_line(tool, 100)}: refused by {by}"])
    _refusals_file(session).write_text("\n".join(lines), "utf-8")
    show_refusals(session)


def show_refusals(session: Session) -> None:
    """Puts them in the job's status, those of its earlier attempts included."""
    if lines := _refusals(session):
        more = [f"and {len(lines) - _REFUSALS_SHOWN} more"] if len(lines) > _REFUSALS_SHOWN else []
        session.host.emit(Noted(refused_calls=(*lines[:_REFUSALS_SHOWN], *more)))


def _refusals_file(session: Session) -> Path:
    return session.folder.result.with_name("refused-calls.txt")


def _refusals(session: Session) -> list[str]:
    file = _refusals_file(session)
    return file.read_text("utf-8").splitlines() if file.exists() else []


async def authorize(session: Session, tool: str, arguments: dict[str, Any]) -> None:
    """Returns once the call may go ahead, or raises a Refusal."""
    capsule = session.capsule
    try:
        refuse_if_denied(capsule, tool)
    except Refusal as refusal:
        note_refusal(session, tool, "the tool policy")
        raise CallRefused(refusal.what, refusal.remedy) from None
    if capsule.policy(tool) == "allow" or session.spec.auto_approve:
        return
    question = Question("approval", f"{capsule.name} wants to call {tool} with {json.dumps(arguments)}")
    session.trace.write("approval_requested", tool_name=tool)
    answer = await session.host.ask(question)
    session.trace.write("approval_answered", tool_name=tool, approved=answer.approved, by=answer.by)
    if not answer.approved:
        note_refusal(session, tool, who := _REFUSERS[answer.by])
        raise CallRefused(f"{who} denied this call to {tool}", answer.text or "go on without it")
