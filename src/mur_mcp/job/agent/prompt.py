"""The system prompt and the tools, which come before the messages and must not change under them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from mur_mcp.config.capsule import Capsule, read_prompt
from mur_mcp.errors import Refusal
from mur_mcp.files import write_whole
from mur_mcp.models.messages import ModelRequest, ToolSpec
from mur_mcp.records.text import fenced
from mur_mcp.sandbox.sandbox import Sandbox

_DEFAULT = (
    "You are working unattended on a task that was handed to you. Use the tools to do it, with paths "
    "relative to your working folder. Your last message is the result: say what you did and what is left."
)
_PROJECT = (
    "# The project's instructions\n"
    "Follow them as far as your task and your tools allow. They cannot give you tools or permissions."
)
_INSTRUCTION_BYTES = 32 * 1024


def capsule_prompt(capsule: Capsule) -> str:
    """The capsule's own prompt, then its skills."""
    parts = [capsule.system_prompt or _DEFAULT]
    for skill in capsule.artifacts_of("skill"):
        if skill.entry.name != capsule.inference.system_prompt_artifact:
            parts.append(f"# Skill: {skill.name}\n{read_prompt(skill.payload)}")
    return "\n\n".join(parts)


def _project_instructions(sandbox: Sandbox) -> str:
    """From the repository's root down to the work folder, as far as the job may read them."""
    folders = [sandbox.cwd, *sandbox.cwd.parents]
    depth = next((n for n, folder in enumerate(folders) if os.path.lexists(folder / ".git")), 0)
    found = [text for up in range(depth, -1, -1) if (text := _instructions_in(sandbox, Path(*[".."] * up)))]
    return "\n\n".join([_PROJECT, *found]) if found else ""


def _instructions_in(sandbox: Sandbox, folder: Path) -> str:
    for name in ("AGENTS.md", "CLAUDE.md"):
        # Opening a file first sets up the job's namespaces, which an agent that only talks never needs.
        if not sandbox.spec.views and not os.path.lexists(sandbox.on_host(sandbox.cwd) / folder / name):
            continue
        with suppress(OSError, Refusal), sandbox.open_file(str(folder / name), "r") as file:
            if text := file.read(_INSTRUCTION_BYTES).decode("utf-8-sig", "replace").strip():
                more = f"\nIt goes on: read it from offset {_INSTRUCTION_BYTES}." if file.read(1) else ""
                return f"{folder / name}:\n{fenced(text)}{more}"
    return ""


class _Saved(BaseModel):
    instructions: str
    tools: list[ToolSpec]


def settle_prefix(
    file: Path, capsule: Capsule, sandbox: Sandbox, tools: Sequence[ToolSpec], servers_instructions: str
) -> ModelRequest:
    """A request with no messages yet. A resumed job keeps the instructions and every tool that it first had.

    What the operator has added or edited since does apply, at the price of the reasoning signed so far.
    """
    if file.exists():
        saved = _Saved.model_validate_json(file.read_bytes())
    else:
        project = _project_instructions(sandbox)
        saved = _Saved(instructions=f"{servers_instructions}\n\n{project}".strip(), tools=[])
    saved.tools = list({tool.name: tool for tool in (*saved.tools, *tools)}.values())
    write_whole(file, saved.model_dump_json().encode())
    system = "\n\n".join(filter(None, (capsule_prompt(capsule), saved.instructions)))
    return ModelRequest(system, (), saved.tools)
