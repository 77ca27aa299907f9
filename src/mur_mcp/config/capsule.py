"""A capsule, resolved: everything that a job needs to know about it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.artifacts import Artifact
from mur_mcp.config.manifest import Manifest, Policy
from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.config.models import AGENT_CLIS, Model

Kind = Literal["command", "agent", "script", "tool"]
Origin = Literal["capsule", "profile", "installed", "bundled"]

AGENT_TOOLS = (
    "read_file",
    "write_file",
    "edit_file",
    "request_input",
    "post_message",
    "spawn_capsule",
    "fleet_run",
)
# Talking to the caller or the team changes nothing, so even a profile needs no approval for it.
_HARMLESS_TOOLS = ("request_input", "post_message")


@dataclass(frozen=True)
class Capsule:
    """A manifest with its models, artifacts and sub-capsules found."""

    name: str
    kind: Kind
    origin: Origin
    file: Path
    manifest: Manifest
    warnings: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    # A script's component.
    component: Path | None = None
    # For a capsule of kind `tool`, the first is the tool itself.
    artifacts: tuple[Artifact, ...] = ()
    # The model, then its fallbacks.
    models: tuple[Model, ...] = ()
    system_prompt: str = ""
    children: tuple["Capsule", ...] = ()
    may_run_fleets: bool = False

    @property
    def agent_cli(self) -> str | None:
        """The program that a `transport: process` agent drives."""
        if self.models and isinstance(self.models[0], CliModel):
            return self.models[0].command
        if not self.models or self.models[0].provider not in AGENT_CLIS or self.models[0].base_url:
            return None
        inference = self.manifest.inference
        return (inference and inference.command) or self.models[0].provider

    @cached_property
    def starts_processes(self) -> bool:
        grants = self.manifest.capabilities
        native = any(artifact.manifest.native for artifact in self.artifacts)
        serves = any(server.command for server in self.mcp_servers.values())
        programs = grants.shell.allow or grants.spawn.allow or grants.install.tool
        return bool(programs or native or serves or self.agent_cli)

    @property
    def mcp_servers(self) -> dict[str, McpServer]:
        """Those that our own agent loop connects to."""
        servers = self.manifest.mcp_servers if self.kind == "agent" and not self.agent_cli else {}
        return {name: server for name, server in servers.items() if not server.disabled}

    @property
    def secret_variables(self) -> set[str]:
        """The variables that hold its MCP servers' secrets, which its commands are not given."""
        return self._secret_places("env").union(*(child.secret_variables for child in self.children))

    @property
    def secret_files(self) -> set[str]:
        """The files that hold its MCP servers' secrets, which it may not read."""
        files = {str(Path(place).expanduser().absolute()) for place in self._secret_places("file")}
        files |= {str(self.file)} if self._secret_places("text") else set()
        return files.union(*(child.secret_files for child in self.children))

    def _secret_places(self, kind: str) -> set[str]:
        references = (each for server in self.mcp_servers.values() for each in server.references)
        return {each.partition(":")[2] for each in references if each.startswith(f"{kind}:")}

    @cached_property
    def has_hooks(self) -> bool:
        return any(artifact.role == "hook" for artifact in self.artifacts)

    @property
    def billable(self) -> bool:
        own = any(model.billed_as == "usage_billed" for model in self.models)
        return own or any(child.billable for child in self.children)

    @property
    def holds_key(self) -> bool:
        """Whether a model's key is written in its manifest."""
        return any(
            model.secret and model.secret.get_secret_value().startswith("text:") for model in self.models
        )

    def policy(self, tool: str) -> Policy:
        default: Policy = "ask" if self.origin == "profile" and tool not in _HARMLESS_TOOLS else "allow"
        return self.manifest.entitlements.policy(tool) or default

    @property
    def granted_tools(self) -> list[str]:
        """Its tools, before policy."""
        grants = self.manifest.capabilities
        names = [
            *grants.shell.allow,
            *(artifact.name for artifact in self.artifacts if artifact.role == "tool"),
        ]
        if self.kind == "agent":
            writers = [] if "." in grants.filesystem.read_only else ["write_file", "edit_file"]
            helpers = ["spawn_capsule"] * bool(self.children) + ["fleet_run"] * self.may_run_fleets
            names = ["read_file", *writers, "request_input", "post_message", *names, *helpers]
        return list(dict.fromkeys(names))

    def grants_tool(self, name: str) -> bool:
        """An MCP server's tools are known only once it runs, so any name of its own counts."""
        return name in self.granted_tools or name.startswith(tuple(f"{each}__" for each in self.mcp_servers))

    @cached_property
    def tools(self) -> list[str]:
        return [tool for tool in self.granted_tools if self.policy(tool) != "deny"]
