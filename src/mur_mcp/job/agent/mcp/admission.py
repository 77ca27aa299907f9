"""What can be known of a capsule's MCP servers before a job starts."""

import shutil

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.mcp_servers import McpServer, value_parts
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.job.agent.masking import Mask
from mur_mcp.models.keys import read_secret


async def admit_servers(capsule: Capsule) -> None:
    for name, server in capsule.mcp_servers.items():
        require_reachable(capsule, name, server)
        await settings_of(name, server, Mask())
        # A profile may list programs that only MUR itself finds; it goes on without those.
        by_name = server.command and "/" not in server.command and "PATH" not in server.env
        if by_name and capsule.origin != "profile" and not shutil.which(server.command or ""):
            what = f"the program {quoted(server.command)} of MCP server {quoted(name)} was not found"
            raise MurError("E-RUN-006", what, file=capsule.file.name)


def require_reachable(capsule: Capsule, name: str, server: McpServer) -> None:
    if server.url and not capsule.manifest.capabilities.network.permits(server.url):
        key = "entitlements.network.outbound.allow_hosts" if capsule.origin == "profile" else None
        place = f"capsules.{capsule.name} in config.yaml" if capsule.origin == "bundled" else capsule.file
        raise Refusal(
            f"{capsule.name} may not reach its MCP server {quoted(name)} at {server.url.split('/')[2]}",
            f"add that host to {key or 'capabilities.network.allow'} of {place}",
        )


async def settings_of(name: str, server: McpServer, mask: Mask) -> dict[str, str]:
    """Its variables or headers with their secrets filled in, each of which `mask` then hides."""
    settings = {}
    for key, value in server.settings.items():
        parts = value_parts(key, value)
        for place in range(1, len(parts), 2):
            parts[place] = await read_secret(parts[place], f"{key} for MCP server {quoted(name)}")
            mask.add(parts[place])
            mask.add(parts[place].removeprefix("Bearer "))
        settings[key] = "".join(parts)
    return settings
