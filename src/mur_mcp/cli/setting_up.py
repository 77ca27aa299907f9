"""Commands for setting up: serving, a client's entry, the catalog, artifacts and the host's health."""

import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from mur_mcp.cli.common import Capsules, Json, show, supervised, tell
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.runs.listing import list_catalog
from mur_mcp.runs.replies import wording

Connect = Annotated[str | None, typer.Option(metavar="URL", help="Bridge stdio to a standing server.")]


def serve(
    http: Annotated[
        bool, typer.Option("--http", help="Serve streamable HTTP, behind a bearer token.")
    ] = False,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name that clients reach it by.")
    ] = None,
    connect: Connect = None,
    capsules: Capsules = None,
) -> None:
    """Serve MCP, on stdio unless told otherwise. This is the default command."""
    if connect and (http or capsules):
        raise MurError(
            "E-ARG-001", "--connect only passes messages on", "give the other options to the standing server"
        )
    if connect:
        from mur_mcp.server import bridge

        bridge.connect(connect)
    from mur_mcp.server import lifetime, standing

    if http:
        standing.serve_http(capsules or (), host, port, allow_host or ())
    lifetime.serve(capsules or ())


class Client(StrEnum):
    claude_desktop = "claude-desktop"
    claude_code = "claude-code"
    cursor = "cursor"
    vscode = "vscode"
    codex = "codex"
    gemini = "gemini"


_CLIENT_FILES = {
    Client.claude_desktop: "claude_desktop_config.json (Settings → Developer → Edit Config)",
    Client.claude_code: ".mcp.json in the project",
    Client.cursor: "~/.cursor/mcp.json",
    Client.vscode: ".vscode/mcp.json in the project",
    Client.codex: "~/.codex/config.toml",
    Client.gemini: "~/.gemini/settings.json",
}


def config(client: Client, connect: Connect = None, capsules: Capsules = None, as_json: Json = False) -> None:
    """Print the entry that adds this server to a client."""
    options = (
        ["--connect", connect] if connect else [f"--capsules={folder.resolve()}" for folder in capsules or ()]
    )
    script = Path(sys.executable).with_name("mur-mcp")
    command, *arguments = [str(script)] if script.exists() else [sys.executable, "-m", "mur_mcp"]
    # Clients start a server with almost no environment, and jobs find their programs by this PATH.
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    if os.environ.get("MUR_HOME"):
        env["MUR_HOME"] = str(Home.from_environment().root)
    entry = {"command": command, "args": [*arguments, "serve", *options], "env": env}
    tell(f"Add this to {_CLIENT_FILES[client]}:")
    if client == Client.codex and not as_json:
        print(f"[mcp_servers.mur]\n{_toml(entry, skip='env')}\n\n[mcp_servers.mur.env]\n{_toml(env)}")
    elif client == Client.vscode:
        show({"servers": {"mur": {"type": "stdio", **entry}}}, True, str)
    else:
        show({"mcp_servers" if client == Client.codex else "mcpServers": {"mur": entry}}, True, str)


def _toml(table: dict[str, Any], skip: str = "") -> str:
    return "\n".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items() if key != skip
    )


def catalog(
    name: Annotated[str | None, typer.Argument()] = None, capsules: Capsules = None, as_json: Json = False
) -> None:
    """List capsules and fleets, and why one cannot start."""
    listing = supervised(lambda supervisor: list_catalog(supervisor, name, None, paged=False), capsules)
    show(listing, as_json, wording.catalog_text)


def install(
    source: Annotated[Path, typer.Argument(exists=True, help="FILE.mur.zip, or a folder.")],
    as_json: Json = False,
) -> None:
    """Install a tool, hook, skill or script capsule."""
    from mur_mcp.config.install import install

    home = Home.from_environment()
    home.create_private()
    manifest, folder = install(source, home.artifacts)
    installed = {"name": manifest.name, "version": manifest.version, "folder": str(folder)}
    show(installed, as_json, "installed {name} {version} in {folder}".format_map)
