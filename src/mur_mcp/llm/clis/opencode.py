"""opencode: `opencode acp`."""

import json
import secrets
from contextlib import suppress
from typing import Any

from mur_mcp.config.agent_clis import OPENCODE_CONFIG, OPENCODE_DATA
from mur_mcp.llm.clis.protocol import Files, Launch, Setup, found

# Its permissions, for each kind of ACP tool call.
_PERMISSIONS = {
    "execute": ("bash",),
    "edit": ("edit",),
    "read": ("read",),
    "search": ("glob", "grep"),
    "fetch": ("webfetch", "websearch"),
}


class Opencode:
    """Its state folder holds XDG_CONFIG_HOME and XDG_DATA_HOME."""

    sign_in = "run `opencode auth login`, or set the provider's key and list it in capabilities.env.allow"

    def shared(self) -> Files:
        return found(
            OPENCODE_CONFIG.path(), "*.md agent agents command commands skill skills", "config/opencode"
        )

    def logins(self) -> Files:
        return found(OPENCODE_DATA.path(), "auth.json", "data/opencode")

    def setup(self, launch: Launch) -> Setup:
        asked = [name for kind in launch.restricted for name in _PERMISSIONS.get(kind, ())]
        settings = {"mcp": _without_mcp_servers(), "permission": dict.fromkeys(asked, "ask")}
        env = {
            "XDG_CONFIG_HOME": str(launch.state.path / "config"),
            "XDG_DATA_HOME": str(launch.state.path / "data"),
            "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # It also serves HTTP on loopback, where any process could give it commands.
            "OPENCODE_SERVER_PASSWORD": secrets.token_urlsafe(),
        }
        return Setup(
            env, files=found(OPENCODE_CONFIG.path(), "opencode.json* config.json", "config/opencode")
        )


def _without_mcp_servers() -> dict[str, Any]:
    servers: dict[str, Any] = {}
    for file in found(OPENCODE_CONFIG.path(), "opencode.json* config.json").values():
        with suppress(OSError, ValueError, KeyError, TypeError):
            servers |= {name: {"enabled": False} for name in json.loads(file.read_bytes())["mcp"]}
    return servers
