"""What can be known about a capsule on this machine before a job starts."""

import shutil

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted, warning
from mur_mcp.job.cli_home import cli_of
from mur_mcp.job.machine import Machine
from mur_mcp.job.sandboxing import effective_capabilities


async def admit(machine: Machine, capsule: Capsule) -> list[str]:
    """Raises if the capsule cannot start here; else returns the warnings for its handle."""
    warnings = await machine.host.admit(
        effective_capabilities(capsule), starts_processes=capsule.starts_processes
    )
    if cli := cli_of(capsule):
        warnings = [*warnings, *_admit_agent_cli(capsule, cli)]
    elif capsule.models:
        warnings = [*warnings, *await admit_models(capsule)]
    if capsule.has_hooks:
        from mur_mcp.job.artifacts import admit_hooks

        warnings = [*warnings, *admit_hooks(capsule)]
    for child in capsule.children:
        warnings = [*warnings, *await admit(machine, child)]
    return warnings


async def admit_models(capsule: Capsule) -> list[str]:
    from mur_mcp import models as llm

    if capsule.mcp_servers:
        from mur_mcp.job.agent.mcp_admission import admit_servers

        await admit_servers(capsule)
    network, inference = capsule.manifest.capabilities.network, capsule.manifest.inference
    assert inference
    for model in capsule.models:
        await llm.check_key(model)
        url = llm.endpoint(model)
        if network.allow and not network.permits(url):
            remedy = f"add its host to capabilities.network.allow in {capsule.file}"
            raise Refusal(f"{capsule.name} may not reach its model at {url}", remedy)
    return llm.silence_bounds(
        capsule.models[0], inference.first_delta_timeout_secs, inference.idle_timeout_secs
    )[1]


def _admit_agent_cli(capsule: Capsule, cli: CliModel) -> list[str]:
    program, manifest, file = quoted(cli.command), capsule.manifest, capsule.file.name
    restricts = any(rule.policy != "allow" for rule in manifest.entitlements.tools)
    restricts |= capsule.policy("*") != "allow"
    if restricts and cli.transport == "process":
        what = f"{program} runs its own tools, so a tool policy of ask or deny cannot be enforced on it"
        allow = f"mur-mcp agent perm tool-allow {capsule.name} '*'"
        raise MurError("E-MAN-004", what, f"use transport: acp or http, or allow every tool: {allow}", file)
    if not shutil.which(cli.command):
        raise MurError("E-RUN-006", f"the agent CLI {program} was not found")
    warnings = []
    if restricts:
        what = f"the tool policy holds only for the calls that {program} asks about"
        warnings.append(warning("W-MAN-001", what, "to be sure, narrow its capabilities too", file))
    if cli.assumed:
        what = f"the agent CLI {program} is unknown, and is driven as if it were claude"
        remedy = "say which it is with inference.provider: claude or codex, or use transport: acp"
        warnings.append(warning("W-MAN-001", what, remedy, file))
    if unused := _unused_by_agent_clis(capsule):
        what = f"{program} runs its own loop, so these have no effect: {', '.join(unused)}"
        warnings.append(warning("W-MAN-001", what, "remove them, or use a model over http", file))
    if not manifest.capabilities.network.open:
        what = f"{program} must reach its service, so the network is open to it and to its tools"
        warnings.append(warning("W-SEC-003", what, 'declare network.allow: ["*"] to accept that'))
    return warnings


def _unused_by_agent_clis(capsule: Capsule) -> list[str]:
    manifest, inference = capsule.manifest, capsule.manifest.inference
    assert inference
    bounds = ("max_tokens", "fallback_chain", "first_delta_timeout_secs", "idle_timeout_secs")
    declared = {f"inference.{key}": getattr(inference, key) for key in bounds} | {
        "context.max_tokens": manifest.context.max_tokens,
        "mcp_servers": manifest.mcp_servers,
        "capabilities.spawn": capsule.children,
        "tool artifacts": any(artifact.role == "tool" for artifact in capsule.artifacts),
    }
    return [key for key, value in declared.items() if value]
