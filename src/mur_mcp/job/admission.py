"""What a capsule needs of this machine: checked before a job starts, and then asked of its sandbox."""

import os
import shutil

from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, Refusal, quoted, warning
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobSpec
from mur_mcp.job.session import own_files, with_its_programs
from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox.policy import Mount, ReadOnly, SandboxSpec, Writable
from mur_mcp.workspace.workspace import Placement


async def admit(machine: Machine, capsule: Capsule) -> list[str]:
    """Raises if the capsule cannot start here; else returns the warnings for its handle."""
    grants = effective_capabilities(capsule)
    warnings = [*await machine.host.admit(grants, starts_processes=capsule.starts_processes)]
    if capsule.models and isinstance(cli := capsule.models[0], CliModel):
        warnings += _admit_agent_cli(capsule, cli)
    elif capsule.models:
        warnings += await admit_models(capsule)
    for secret in grants.secrets:
        await secret.read()
    if capsule.has_hooks:
        from mur_mcp.job.artifacts import admit_hooks

        warnings += admit_hooks(capsule)
    for child in capsule.children:
        warnings += await admit(machine, child)
    return warnings


async def admit_models(capsule: Capsule) -> list[str]:
    from mur_mcp.models.exchange import silence_bounds
    from mur_mcp.models.providers import check_key, endpoint

    if capsule.mcp_servers:
        from mur_mcp.job.agent.mcp_admission import admit_servers

        await admit_servers(capsule)
    network, inference = capsule.manifest.capabilities.network, capsule.inference
    for model in capsule.models:
        await check_key(model)
        url = endpoint(model)
        if network.allow and not network.permits(url):
            remedy = f"add its host to capabilities.network.allow in {capsule.file}"
            raise Refusal(f"{capsule.name} may not reach its model at {url}", remedy)
    return silence_bounds(capsule.models[0], inference.first_delta_timeout_secs, inference.idle_timeout_secs)[
        1
    ]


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
    manifest, inference = capsule.manifest, capsule.inference
    bounds = ("max_tokens", "fallback_chain", "first_delta_timeout_secs", "idle_timeout_secs")
    declared = {f"inference.{key}": getattr(inference, key) for key in bounds} | {
        "context.max_tokens": manifest.context.max_tokens,
        "mcp_servers": manifest.mcp_servers,
        "capabilities.spawn": capsule.children,
        "tool artifacts": capsule.artifacts_of("tool"),
    }
    return [key for key, value in declared.items() if value]


def effective_capabilities(capsule: Capsule) -> Capabilities:
    """An agent CLI reaches its own service, so its process needs the network whatever the capsule says."""
    grants = with_its_programs(capsule)
    if capsule.agent_cli and not grants.network.open:
        return grants.model_copy(
            update={"network": Network(allow=("*",), unix_sockets=grants.network.unix_sockets)}
        )
    return grants


def sandbox_spec(spec: JobSpec, folder: JobFolder, placement: Placement) -> SandboxSpec:
    capsule, grants = spec.capsule, effective_capabilities(spec.capsule)
    for path in (*spec.grants.read, *spec.grants.write):
        # Since it was approved, another job may have put a link on its way.
        if os.path.realpath(path) != path:
            raise Refusal(f"the grant of {quoted(path, 300)} now leads elsewhere", "grant the link's target")
    files = grants.filesystem
    if spec.secrets.files:
        files = files.model_copy(update={"deny": tuple(dict.fromkeys(files.deny + spec.secrets.files))})
        grants = grants.model_copy(update={"filesystem": files})
    mounts: list[Mount] = [*map(ReadOnly, own_files(capsule, folder))]
    if "." in files.read_only:
        mounts += [ReadOnly(each.at) if isinstance(each, Writable) else each for each in placement.mounts]
    else:
        mounts += placement.mounts
    may_commit = not (files.scope or "." in files.read_only)
    mounts += map(Writable if may_commit else ReadOnly, placement.git_folders)
    if capsule.agent_cli or capsule.children:
        from mur_mcp.agent_clis import read_by_clis

        if paths := list(read_by_clis(capsule)):
            (state := folder.root / "cli").mkdir(exist_ok=True)
            mounts += [*map(ReadOnly, paths), Writable(state)]
    return SandboxSpec(
        name=capsule.name,
        capabilities=grants,
        work=placement.work,
        home=folder.home,
        tmp=folder.tmp,
        starts_processes=capsule.starts_processes,
        env=dict(placement.env + spec.env),
        withheld=spec.secrets.variables,
        stop_grace=spec.stop_grace,
        tmp_layer=placement.tmp_layer,
        loopback=spec.loopback,
        mounts=tuple(mounts),
        project=placement.project,
        copy=placement.copy,
        grants=spec.grants,
        command=spec.task if capsule.kind == "command" else "",
        environ=spec.environ,
        forwards=spec.forwards,
    )
