"""Agent CLIs: one file for each, saying how it is started and how its events read."""

from mur_mcp.llm.clis.claude import Claude
from mur_mcp.llm.clis.codex import Codex
from mur_mcp.llm.clis.gemini import Gemini
from mur_mcp.llm.clis.opencode import Opencode
from mur_mcp.llm.clis.other import OtherAgent
from mur_mcp.llm.clis.protocol import AgentCli, NativeCli

# By CliModel.provider.
NATIVE: dict[str, NativeCli] = {"claude": Claude(), "codex": Codex()}
CLIS: dict[str, AgentCli] = {**NATIVE, "gemini": Gemini(), "opencode": Opencode(), "acp": OtherAgent()}
