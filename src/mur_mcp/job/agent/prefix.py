"""The system prompt and the tools, which come before the messages and must not change under them."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from mur_mcp.job.agent.prompt import project_instructions, system_prompt
from mur_mcp.job.session import Session
from mur_mcp.models import ToolSpec


@dataclass(frozen=True)
class Prefix:
    """What every request of a conversation starts with."""

    system: str
    tools: Sequence[ToolSpec]


class _Saved(BaseModel):
    model_config = ConfigDict(defer_build=True)

    instructions: str
    tools: list[ToolSpec]


async def settle_prefix(session: Session, tools: Sequence[ToolSpec]) -> Prefix:
    """A resumed job keeps the project's instructions as it first read them, and every tool that it had.

    What the operator has added or edited since does apply, at the price of the reasoning signed so far.
    """
    file = session.output.path.with_name("prefix.json")
    if file.exists():
        saved = _Saved.model_validate_json(file.read_bytes())
    else:
        saved = _Saved(
            instructions=await session.machine.in_thread(project_instructions, session.sandbox), tools=[]
        )
    saved.tools = list({tool.name: tool for tool in (*saved.tools, *tools)}.values())
    draft = file.with_suffix(".new")
    draft.write_text(saved.model_dump_json(), "utf-8")
    draft.replace(file)
    return Prefix("\n\n".join(filter(None, (system_prompt(session), saved.instructions))), saved.tools)
