"""opencode: `opencode acp`."""

import json
import secrets

from mur_mcp.agent_clis.base import AgentCli, CliLaunch, Files, Setup, found
from mur_mcp.config.agent_clis import OPENCODE_CONFIG, OPENCODE_DATA, read_settings

# Its permissions, for each kind of ACP tool call.
_PERMISSIONS = {
    "execute": ("bash",),
    "edit": ("edit",),
    "read": ("read",),
    "search": ("glob", "grep"),
    "fetch": ("webfetch", "websearch"),
}


class Opencode(AgentCli):
    """Its state folder holds XDG_CONFIG_HOME and XDG_DATA_HOME."""

    sign_in = "run `opencode auth login`, or set the provider's key and list it in capabilities.env.allow"

    def shared(self) -> Files:
        return found(
            OPENCODE_CONFIG.path(), "*.md agent agents command commands skill skills", "config/opencode"
        )

    def logins(self) -> Files:
        return found(OPENCODE_DATA.path(), "auth.json", "data/opencode")

    def setup(self, launch: CliLaunch) -> Setup:
        files = found(OPENCODE_CONFIG.path(), "opencode.json* config.json", "config/opencode")
        asked = [name for kind in launch.restricted for name in _PERMISSIONS.get(kind, ())]
        settings = {
            "mcp": _without_mcp_servers(files),
            "permission": dict.fromkeys(asked, "ask"),
            "experimental": {"continue_loop_on_deny": True},
        }
        env = {
            "XDG_CONFIG_HOME": str(launch.state.path / "config"),
            "XDG_DATA_HOME": str(launch.state.path / "data"),
            "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # It also serves HTTP on loopback, where any process could give it commands.
            "OPENCODE_SERVER_PASSWORD": secrets.token_urlsafe(),
        }
        return Setup(env, files=files)


def _without_mcp_servers(files: Files) -> dict[str, dict[str, bool]]:
    """Settings are merged, so each of the user's servers must be turned off by name."""
    tables = ((read_settings(file) or {}).get("mcp") for file in files.values())
    return {name: {"enabled": False} for table in tables if isinstance(table, dict) for name in table}
