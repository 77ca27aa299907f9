"""Commands for MCP clients: serving one, and printing its entry."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mur_mcp.cli.common import Capsules, Json, seconds_of, show, tell
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import real
from mur_mcp.mcp.on_demand import OnDemandServer

Connect = Annotated[str | None, typer.Option(metavar="URL", help="Bridge stdio to a standing server.")]
Standing = Annotated[
    bool, typer.Option("--standing", help="Bridge stdio to a standing server that is started on demand.")
]


def serve(
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP, behind a token.")] = False,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
    allow_host: Annotated[list[str] | None, typer.Option(help="Another name for this host.")] = None,
    connect: Connect = None,
    capsules: Capsules = None,
    standing: Standing = False,
    idle: Annotated[str, typer.Option(help="With --standing: leave after this long without work.")] = "1h",
) -> None:
    """Serve MCP, on stdio unless told otherwise. This is the default command."""
    _require_one_way(connect, standing, http or bool(capsules))
    if http and standing:
        raise MurError("E-ARG-001", "--standing starts its own server", "leave out --http or --standing")
    server = OnDemandServer(Home.from_environment(), capsules or (), seconds_of("--idle", idle))
    if standing:
        server.url()  # it loads while the bridge does
    if connect or standing:
        from mur_mcp.mcp.bridge import bridge

        bridge(connect or server)
    from mur_mcp.mcp import lifetime

    if http:
        from mur_mcp.mcp.standing import listen, serve_on

        serve_on(listen(host, port), capsules or (), [host, *(allow_host or ())])
    lifetime.serve(capsules or ())


def _require_one_way(connect: str | None, standing: bool, server_options: bool) -> None:
    if connect and (standing or server_options):
        remedy = "give the other options to the standing server"
        raise MurError("E-ARG-001", "--connect only passes messages on", remedy)


ClientName = Literal["claude-desktop", "claude-code", "cursor", "vscode", "codex", "gemini", "opencode"]

_FILES = {
    "claude-desktop": "claude_desktop_config.json (Settings → Developer → Edit Config)",
    "claude-code": ".mcp.json in the project",
    "cursor": "~/.cursor/mcp.json",
    "vscode": ".vscode/mcp.json in the project",
    "codex": "~/.codex/config.toml",
    "gemini": "~/.gemini/settings.json",
    "opencode": "~/.config/opencode/opencode.json",
}
# Whether a model may start jobs unasked is for the user to say.
_APPROVALS = {
    "claude-code": "`claude -p` cannot ask before it calls a tool. To allow ours: --allowedTools mcp__mur",
    "codex": "`codex exec` cannot ask before it starts a job, so it cancels the call. To allow it, "
    'add under [mcp_servers.mur]: default_tools_approval_mode = "approve"',
    "gemini": "`gemini -p` cannot ask before it calls a tool, so it hides ours. "
    'To allow them, add to the entry: "trust": true',
    "opencode": 'opencode calls tools unasked. To be asked, add: "permission": {"mur_*": "ask"}',
}
_USUAL_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_INDEX_URL", "JAVA_HOME", "VIRTUAL_ENV")
_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")
_NO_KEYS = "Put no API key in the entry: name it in models.yaml (`secret: file:PATH`), or use an agent CLI."


def config(
    client: ClientName,
    connect: Connect = None,
    capsules: Capsules = None,
    as_json: Json = False,
    standing: Standing = False,
) -> None:
    """Print the entry that adds this server to a client."""
    _require_one_way(connect, standing, False)
    folders = [f"--capsules={real(folder)}" for folder in capsules or ()]
    script = Path(sys.executable).with_name("mur-mcp")
    argv = [str(script)] if script.exists() else [sys.executable, "-m", "mur_mcp"]
    argv += ["serve", *(["--connect", connect] if connect else ["--standing"] * standing + folders)]
    # Clients start a server with almost no environment, and jobs find their programs by this PATH.
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    if os.environ.get("MUR_HOME"):
        env["MUR_HOME"] = str(Home.from_environment().root)
    if command := _add_command(client, argv, env):
        tell("Run:", f"  {shlex.join(command)}", f"Or add this to {_FILES[client]}:")
    else:
        tell(f"Add this to {_FILES[client]}:")
    settings = _settings(client, argv, env)
    show(settings, as_json or client != "codex", _toml)
    sys.stdout.flush()
    tell(_APPROVALS.get(client), _NO_KEYS)


def _add_command(client: ClientName, argv: list[str], env: dict[str, str]) -> list[str] | None:
    """The client's own way to add a server, for all of the user's projects. Codex's cannot say `required`."""
    variables = [f"--env={name}={value}" for name, value in env.items()]
    match client:
        case "claude-code":
            return ["claude", "mcp", "add", "--scope", "user", "mur", *variables, "--", *argv]
        case "gemini":
            return ["gemini", "mcp", "add", "--scope", "user", *variables, "mur", argv[0], "--", *argv[1:]]
        case "opencode":
            return ["opencode", "mcp", "add", "mur", *variables, "--", *argv]
        case "vscode":
            entry = {"name": "mur", "command": argv[0], "args": argv[1:], "env": env}
            return ["code", "--add-mcp", json.dumps(entry)]
    return None


def _settings(client: ClientName, argv: list[str], env: dict[str, str]) -> dict[str, Any]:
    entry = {"command": argv[0], "args": argv[1:], "env": env}
    match client:
        case "codex":
            # Without `required`, its first step does not wait for our tools. With it, a slow start is fatal.
            waiting = {"required": True, "startup_timeout_sec": 60}
            # It passes only the variables that the entry names, and takes their values from its own.
            names = {*filter(str.isidentifier, os.environ), *_USUAL_VARIABLES} - {*env, *_SHELLS_OWN}
            return {"mcp_servers": {"mur": entry | waiting | {"env_vars": sorted(names)}}}
        case "vscode":
            return {"servers": {"mur": {"type": "stdio", **entry}}}
        case "opencode":
            return {"mcp": {"mur": {"type": "local", "command": argv, "environment": env}}}
    return {"mcpServers": {"mur": entry}}


def _toml(settings: dict[str, Any]) -> str:
    entry = dict(settings["mcp_servers"]["mur"])
    tables = {"mcp_servers.mur": entry, "mcp_servers.mur.env": entry.pop("env")}
    return "\n\n".join(
        "\n".join([f"[{name}]", *(f"{key} = {json.dumps(table[key], ensure_ascii=False)}" for key in table)])
        for name, table in tables.items()
    )
