"""A capsule, resolved: everything that a job needs to know about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mur_mcp.config.artifacts import Artifact
from mur_mcp.config.manifest import Manifest, Policy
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
        if not self.models or self.models[0].provider not in AGENT_CLIS or self.models[0].base_url:
            return None
        inference = self.manifest.inference
        return (inference and inference.command) or self.models[0].provider

    @property
    def starts_processes(self) -> bool:
        grants = self.manifest.capabilities
        native = any(artifact.manifest.native for artifact in self.artifacts)
        return bool(
            grants.shell.allow or grants.spawn.allow or grants.install.tool or native or self.agent_cli
        )

    @property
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

    @property
    def tools(self) -> list[str]:
        return [tool for tool in self.granted_tools if self.policy(tool) != "deny"]
