"""A MUR agent's profile.yaml, and the manifest that it amounts to."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mur_mcp.config.capabilities import MIB, Filesystem
from mur_mcp.config.limits import Limits
from mur_mcp.config.manifest import McpServers, ToolRules
from mur_mcp.config.units import Count
from mur_mcp.config.yaml_file import Section


class ProfileModel(Section):
    """A model named in the profile itself."""

    provider: str
    name: str
    params: dict[str, Any] = Field(default_factory=dict)


class Outbound(Section):
    """The hosts that the agent may reach."""

    open_ended = True

    mode: str = "restricted"
    allow_hosts: tuple[str, ...] = ()


class ProfileNetwork(Section):
    """The network entitlement."""

    unimplemented = frozenset({"inbound"})

    outbound: Outbound = Field(default_factory=Outbound)


class Spawn(Section):
    """The programs that the agent may run."""

    mode: Literal["allowlist", "any", "none", "strict"] = "allowlist"
    allowed: tuple[str, ...] = ()


class Processes(Section):
    """The process entitlement."""

    spawn: Spawn = Field(default_factory=Spawn)


class ProcessLimits(Section):
    """MUR's names for host limits."""

    cpu_seconds: Count | None = None
    memory_mb: Count | None = None
    file_descriptors: Count | None = None
    processes: Count | None = None


class Entitlements(ToolRules):
    """All that a profile grants."""

    open_ended = True

    filesystem: Filesystem = Field(default_factory=Filesystem)
    network: ProfileNetwork = Field(default_factory=ProfileNetwork)
    processes: Processes = Field(default_factory=Processes)
    limits: ProcessLimits = Field(default_factory=ProcessLimits)


class Profile(Section):
    """The whole file."""

    open_ended = True

    name: str
    version: str = "0"
    description: str = ""
    sys_prompt_file: str | None = None
    model: ProfileModel | None = None
    model_ref: str | None = None
    fallback_chain: tuple[str, ...] = ()
    mcp_servers: McpServers = Field(default_factory=dict)
    limits: Limits = Field(default_factory=Limits)
    entitlements: Entitlements = Field(default_factory=Entitlements)

    def as_manifest(self) -> dict[str, Any]:
        grants, bounds = self.entitlements, self.entitlements.limits
        spawn, outbound = grants.processes.spawn, grants.network.outbound
        programs = {"any": ["bash"], "none": []}.get(spawn.mode, [Path(name).name for name in spawn.allowed])
        hosts = {"unrestricted": ["*"], "off": []}.get(outbound.mode, list(outbound.allow_hosts))
        inference = {
            "model_ref": self.model_ref,
            "fallback_chain": self.fallback_chain,
            "system_prompt_file": self.sys_prompt_file,
        }
        model = self.model and {
            "provider": self.model.provider,
            "model": self.model.name,
            "driver": {"config": self.model.params},
        }
        return {
            "name": self.name,
            "version": self.version,
            "description": self.description,
            "inference": inference | (model or {}),
            "mcp_servers": self.mcp_servers,
            "limits": self.limits,
            "entitlements": {"tools": grants.tools},
            "capabilities": {
                "shell": {"allow": programs},
                "network": {"allow": hosts},
                "filesystem": grants.filesystem,
                "resources": {
                    "cpu_seconds": bounds.cpu_seconds,
                    "cgroup_memory_bytes": bounds.memory_mb and bounds.memory_mb * MIB,
                    "max_open_files": bounds.file_descriptors,
                    "cgroup_pids_max": bounds.processes,
                    "max_processes": bounds.processes,
                },
            },
        }
