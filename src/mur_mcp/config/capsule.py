"""A capsule, resolved: its manifest, with the artifacts and the prompt that it names found on disk."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.manifest import (
    SCOPED_NAME,
    ArtifactEntry,
    ArtifactManifest,
    Inference,
    Manifest,
    McpServer,
    Policy,
    ToolRule,
)
from mur_mcp.config.models import Model
from mur_mcp.config.yaml_file import load
from mur_mcp.errors import MurError, quoted
from mur_mcp.files import real

MANIFEST = "murmur.yaml"
Role = Literal["tool", "hook", "skill", "driver"]
_ROLES: dict[str, Role] = {"hook": "hook", "skill": "skill", "driver": "driver"}


@dataclass(frozen=True)
class Artifact:
    """A declared tool, hook, skill or driver, with its files found."""

    role: Role
    entry: ArtifactEntry
    manifest: ArtifactManifest
    folder: Path
    # The component, the native program or the skill's text.
    payload: Path

    @property
    def name(self) -> str:
        """What a model calls it: the name without its scope."""
        return self.entry.name.rpartition("/")[2]


def store_name(name: str) -> str:
    return name.replace("/", "+")


def component_in(folder: Path) -> Path | None:
    """capsule.wasm, or the folder's only component."""
    found = sorted(folder.glob("*.wasm"))
    if len(found) <= 1:
        return next(iter(found), None)
    if folder / "capsule.wasm" in found:
        return folder / "capsule.wasm"
    raise MurError("E-RUN-004", f"{folder} holds {len(found)} components", "name the one to run capsule.wasm")


def installed(store: Path, name: str, version: str | None = None) -> Path | None:
    """The folder of that version, or of the highest."""
    if not SCOPED_NAME.fullmatch(name):
        return None
    folders = [file.parent for file in (store / store_name(name)).glob(f"[!.]*/{MANIFEST}")]
    wanted = [folder for folder in folders if version in (None, folder.name)]
    return max(wanted, key=lambda folder: [int(n) for n in re.findall("[0-9]+", folder.name)], default=None)


def payload_of(manifest: ArtifactManifest, folder: Path) -> Path:
    """The file to run or read, which must be there along with every file the manifest requires."""
    if manifest.runtime == "skill":
        payload = next(folder.glob("[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"), folder / "skill.md")
    elif manifest.native:
        payload = folder / "bin" / manifest.name.rpartition("/")[2]
    else:
        payload = component_in(folder) or folder / "capsule.wasm"
    for needed in (payload, *(folder / name for name in manifest.requires_files)):
        if not needed.exists():
            raise MurError("E-ART-001", f"artifact {quoted(manifest.name)} lacks {needed}")
    return payload


def find_artifact(entry: ArtifactEntry, capsule_folder: Path, store: Path) -> Artifact:
    role = _ROLES.get(entry.runtime, "tool")
    name, source = quoted(entry.name), entry.source
    place = real(capsule_folder / source) if source else installed(store, entry.name, entry.version)
    if place is None:
        raise MurError("E-RUN-008", f"artifact {name} {entry.version or '(any)'} is not installed")
    if not place.exists():
        raise MurError("E-RUN-008", f"the source of {name} is missing: {place}", "correct `source:`")
    if role == "skill" and not (place / MANIFEST).exists():
        manifest = ArtifactManifest.model_construct(name=entry.name, version="0", runtime="skill")
        if place.is_file():
            return Artifact(role, entry, manifest, place.parent, place)
    else:
        manifest = load(ArtifactManifest, place / MANIFEST).value
    return Artifact(role, entry, manifest, place, payload_of(manifest, place))


Kind = Literal["command", "agent", "script", "tool"]
Origin = Literal["capsule", "profile", "installed", "bundled"]

_FILE_TOOLS = ("read_file", "write_file", "edit_file")
AGENT_TOOLS = (*_FILE_TOOLS, "request_input", "post_message", "spawn_capsule", "fleet_run")
# Talking to the caller or the team changes nothing, so even a profile needs no approval for it.
_HARMLESS_TOOLS = ("request_input", "post_message")


def policy_in(rules: Sequence[ToolRule], tool: str) -> Policy | None:
    """That of the rule with the exact name, else of the one with the longest `prefix*`."""
    exact = [rule for rule in rules if rule.pattern == tool]
    by_prefix = [rule for rule in rules if rule.pattern[-1:] == "*" and tool.startswith(rule.pattern[:-1])]
    best = max(exact or by_prefix, key=lambda rule: len(rule.pattern), default=None)
    return best.policy if best else None


@dataclass(frozen=True)
class Capsule:
    """Something that can be given a task: a manifest with its models, artifacts and sub-capsules found.

    It is a plain value that holds all that a job needs to know, so it can be sent to another machine.
    """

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
    def inference(self) -> Inference:
        """For an agent."""
        assert self.manifest.inference
        return self.manifest.inference

    @property
    def agent_cli(self) -> str | None:
        """The program that a `transport: process` agent drives."""
        return self.models[0].command if self.models and isinstance(self.models[0], CliModel) else None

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
        """The variables that hold its secrets and its MCP servers', which its commands are not given."""
        return self._secret_places("env").union(*(child.secret_variables for child in self.children))

    @property
    def secret_files(self) -> set[str]:
        """The files that hold its secrets and its MCP servers', which it may not read."""
        files = {str(Path(place).expanduser().absolute()) for place in self._secret_places("file")}
        files |= {str(self.file)} if self._secret_places("text") else set()
        return files.union(*(child.secret_files for child in self.children))

    def _secret_places(self, kind: str) -> set[str]:
        references = [each for server in self.mcp_servers.values() for each in server.references]
        for secret in self.manifest.capabilities.secrets:
            references += [secret.reference, f"env:{secret.env}"]
        return {each.partition(":")[2] for each in references if each.startswith(f"{kind}:")}

    def artifacts_of(self, role: Role) -> list[Artifact]:
        return [artifact for artifact in self.artifacts if artifact.role == role]

    @property
    def has_hooks(self) -> bool:
        return bool(self.artifacts_of("hook"))

    @property
    def billable(self) -> bool:
        own = any(model.billed_as == "usage_billed" for model in self.models)
        return own or any(child.billable for child in self.children)

    @property
    def holds_key(self) -> bool:
        """Whether a model's key is written in its manifest."""
        return any(each.secret.get_secret_value().startswith("text:") for each in self.models if each.secret)

    def policy(self, tool: str) -> Policy:
        default: Policy = "ask" if self.origin == "profile" and tool not in _HARMLESS_TOOLS else "allow"
        return policy_in(self.manifest.entitlements.tools, tool) or default

    @property
    def granted_tools(self) -> list[str]:
        """Its tools, before policy."""
        grants = self.manifest.capabilities
        names = [*grants.shell.allow, *(tool.name for tool in self.artifacts_of("tool"))]
        if self.kind == "agent":
            files = _FILE_TOOLS[:1] if "." in grants.filesystem.read_only else _FILE_TOOLS
            helpers = ["spawn_capsule"] * bool(self.children) + ["fleet_run"] * self.may_run_fleets
            names = [*files, "request_input", "post_message", *names, *helpers]
        return list(dict.fromkeys(names))

    def grants_tool(self, name: str) -> bool:
        """An MCP server's tools are known only once it runs, so any name of its own counts."""
        return name in self.granted_tools or name.startswith(tuple(f"{each}__" for each in self.mcp_servers))

    @cached_property
    def tools(self) -> list[str]:
        return [tool for tool in self.granted_tools if self.policy(tool) != "deny"]


MAX_PROMPT_BYTES = 1 << 20


def system_prompt(capsule: Capsule, inference: Inference) -> str:
    if name := inference.system_prompt_artifact:
        file = next((artifact.payload for artifact in capsule.artifacts if artifact.entry.name == name), None)
        if file is None:
            what = f"system_prompt_artifact {quoted(name)} is not among `artifacts`"
            raise MurError("E-RUN-009", what, f"declare it in {capsule.file}", capsule.file.name)
    elif inference.system_prompt_file:
        file = capsule.file.parent / inference.system_prompt_file
    else:
        return inference.system_prompt or ""
    return read_prompt(file)


def read_prompt(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_PROMPT_BYTES or not file.is_file():
            raise MurError("E-RUN-009", f"{file} is not a text file of at most 1 MiB")
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise MurError("E-RUN-009", f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise MurError("E-RUN-009", f"{file} is not UTF-8 text", "save it as UTF-8") from None
