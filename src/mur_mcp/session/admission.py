"""What can be known about a capsule on this machine before a job starts."""

import shutil

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted, warning
from mur_mcp.session.machine import Machine


def effective_capabilities(capsule: Capsule) -> Capabilities:
    """An agent CLI reaches its own service, so its process needs the network whatever the capsule says."""
    grants = capsule.manifest.capabilities
    if capsule.agent_cli and not grants.network.open:
        return grants.model_copy(
            update={"network": Network(allow=("*",), unix_sockets=grants.network.unix_sockets)}
        )
    return grants


async def admit(machine: Machine, capsule: Capsule) -> list[str]:
    """Raises if the capsule cannot start here; else returns the warnings for its handle."""
    warnings = await machine.host.admit(
        effective_capabilities(capsule), starts_processes=capsule.starts_processes
    )
    if capsule.agent_cli:
        warnings = [*warnings, *_admit_agent_cli(capsule, capsule.agent_cli)]
    elif capsule.models:
        warnings = [*warnings, *await admit_models(capsule)]
    if capsule.has_hooks:
        from mur_mcp.session.artifacts import admit_hooks

        warnings = [*warnings, *admit_hooks(capsule)]
    for child in capsule.children:
        warnings = [*warnings, *await admit(machine, child)]
    return warnings


async def admit_models(capsule: Capsule) -> list[str]:
    from mur_mcp import llm

    network, inference = capsule.manifest.capabilities.network, capsule.manifest.inference
    assert inference
    for model in capsule.models:
        await llm.check_key(model)
        if network.allow and not network.permits(url := llm.endpoint(model)):
            remedy = f"add its host to capabilities.network.allow in {capsule.file}"
            raise Refusal(f"{capsule.name} may not reach its model at {url}", remedy)
    return llm.silence_bounds(
        capsule.models[0], inference.first_delta_timeout_secs, inference.idle_timeout_secs
    )[1]


def _admit_agent_cli(capsule: Capsule, program: str) -> list[str]:
    rules = capsule.manifest.entitlements
    if any(rule.policy != "allow" for rule in rules.tools) or capsule.policy("*") != "allow":
        what = (
            f"{quoted(program)} runs its own tools, so a tool policy of ask or deny cannot be enforced on it"
        )
        remedy = (
            f"use a model over http, or allow every tool: mur-mcp agent perm tool-allow {capsule.name} '*'"
        )
        raise MurError("E-MAN-004", what, remedy, capsule.file.name)
    if not shutil.which(program):
        raise MurError("E-RUN-006", f"the agent CLI {quoted(program)} was not found")
    if capsule.manifest.capabilities.network.open:
        return []
    what = f"{quoted(program)} must reach its service, so the network is open to it and to its tools"
    return [warning("W-SEC-003", what, 'declare network.allow: ["*"] to accept that')]
