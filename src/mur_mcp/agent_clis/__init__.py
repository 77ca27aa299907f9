"""Agent CLIs: one file for each, saying how it is started and how its events read.

They read the user's own settings and logins, and write in a state folder of the job's.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from mur_mcp.agent_clis.base import AgentCli
from mur_mcp.agent_clis.claude import Claude
from mur_mcp.agent_clis.codex import Codex
from mur_mcp.agent_clis.gemini import Gemini
from mur_mcp.agent_clis.opencode import Opencode
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import Capsule
from mur_mcp.files import real

# By CliModel.provider. `transport: process` drives the native ones, by their own event formats.
NATIVE: dict[str, Claude | Codex] = {"claude": Claude(), "codex": Codex()}
CLIS: dict[str, AgentCli] = {**NATIVE, "gemini": Gemini(), "opencode": Opencode(), "acp": AgentCli()}


def read_by_clis(capsule: Capsule) -> Iterator[Path]:
    """What a job's sandbox must let the CLIs of a capsule and its sub-capsules read."""
    if capsule.models and isinstance(model := capsule.models[0], CliModel):
        program = real(shutil.which(model.command) or model.command)
        # An npm package's program needs the files beside it; any other is granted alone.
        yield next((parent for parent in reversed(program.parents) if parent.name == "node_modules"), program)
        yield from (real(path) for path in CLIS[model.provider].shared().values())
    for child in capsule.children:
        yield from read_by_clis(child)
