"""A capsule's tool policy, in the kinds of tool call that ACP knows."""

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule

_KINDS = ("execute", "edit", "delete", "move", "read", "search", "fetch", "other")
_STRICTNESS = ("allow", "ask", "deny")


def governing_tool(capsule: Capsule, kind: str) -> str | None:
    """The tool whose policy decides a call of that kind. None: the capsule has no such tool."""
    if kind == "execute":
        ours: tuple[str, ...] = SHELLS
    elif kind in ("edit", "delete", "move"):
        ours = ("write_file", "edit_file")
    elif kind in ("read", "search"):
        ours = ("read_file",)
    else:
        return kind
    granted = [tool for tool in ours if tool in capsule.granted_tools]
    return max(granted, key=lambda tool: _STRICTNESS.index(capsule.policy(tool)), default=None)


def restricted_kinds(capsule: Capsule) -> frozenset[str]:
    tools = {kind: governing_tool(capsule, kind) for kind in _KINDS}
    return frozenset(kind for kind, tool in tools.items() if not tool or capsule.policy(tool) != "allow")
