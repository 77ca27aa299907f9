"""Agent CLIs: one file for each, saying how it is started and how its events read."""

from mur_mcp.agent_clis.claude import Claude
from mur_mcp.agent_clis.codex import Codex
from mur_mcp.agent_clis.gemini import Gemini
from mur_mcp.agent_clis.opencode import Opencode
from mur_mcp.agent_clis.other import OtherAgent
from mur_mcp.agent_clis.protocol import AgentCli, NativeCli

# By CliModel.provider.
NATIVE: dict[str, NativeCli] = {"claude": Claude(), "codex": Codex()}
CLIS: dict[str, AgentCli] = {**NATIVE, "gemini": Gemini(), "opencode": Opencode(), "acp": OtherAgent()}
