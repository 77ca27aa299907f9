"""What can be known of a capsule's MCP servers before they start: their variables, secrets and addresses."""

import shutil

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.manifest import McpServer
from mur_mcp.config.models import http_url
from mur_mcp.config.secrets import read_secret
from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.job.agent.recorder import Mask


async def admit_servers(capsule: Capsule) -> None:
    for name in capsule.mcp_servers:
        server = await filled_in(capsule, name, Mask())
        # A profile may list programs that only MUR itself finds; it goes on without those.
        by_name = server.command and "/" not in server.command and "PATH" not in server.env
        if by_name and capsule.origin != "profile" and not shutil.which(server.command or ""):
            what = f"the program {quoted(server.command)} of MCP server {quoted(name)} was not found"
            raise MurError("E-RUN-006", what, file=capsule.file.name)


async def filled_in(capsule: Capsule, name: str, mask: Mask) -> McpServer:
    """The server with its variables and secrets filled in, which `mask` then hides. It may be reached."""
    server, label = capsule.mcp_servers[name], f"MCP server {quoted(name)}"

    async def fill(key: str, value: str) -> str:
        parts = server.parts(key, value)
        for place in range(1, len(parts), 2):
            parts[place] = await read_secret(parts[place], f"{key} for {label}")
            mask.add(parts[place])
            mask.add(parts[place].removeprefix("Bearer "))
        return "".join(parts)

    url = server.url and await fill("url", server.url)
    try:
        reachable = not url or capsule.manifest.capabilities.network.permits(http_url(url))
    except ValueError as error:
        raise MurError("E-MAN-003", f"the url of {label} {error}", file=capsule.file.name) from None
    if url and not reachable:
        key = "entitlements.network.outbound.allow_hosts" if capsule.origin == "profile" else None
        place = f"capsules.{capsule.name} in config.yaml" if capsule.origin == "bundled" else capsule.file
        remedy = f"add that host to {key or 'capabilities.network.allow'} of {place}"
        raise Refusal(f"{capsule.name} may not reach its {label} at {url.split('/')[2]}", remedy)
    filled = {
        "url": url,
        "command": server.command and await fill("command", server.command),
        "args": [await fill("args", word) for word in server.args],
        "env": {key: await fill(key, value) for key, value in server.env.items()},
        "headers": {key: await fill(key, value) for key, value in server.headers.items()},
    }
    return server.model_copy(update=filled)
