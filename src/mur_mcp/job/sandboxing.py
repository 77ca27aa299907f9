"""What a job's sandbox needs beyond the capsule's own grants."""

from pathlib import Path

from mur_mcp.config.capabilities import Capabilities, Network
from mur_mcp.config.capsule import Capsule
from mur_mcp.job import cli_home
from mur_mcp.job.seam import JobSpec
from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox.spec import SandboxSpec
from mur_mcp.workspace import Placement, Worktree


def effective_capabilities(capsule: Capsule) -> Capabilities:
    """An agent CLI reaches its own service, so its process needs the network whatever the capsule says."""
    grants = capsule.manifest.capabilities
    if capsule.agent_cli and not grants.network.open:
        return grants.model_copy(
            update={"network": Network(allow=("*",), unix_sockets=grants.network.unix_sockets)}
        )
    return grants


def sandbox_spec(
    spec: JobSpec, folder: JobFolder, placement: Placement, worktree: Worktree | None, tmp_layer: Path
) -> SandboxSpec:
    capsule = spec.capsule
    grants = _denying(effective_capabilities(capsule), spec.secrets.files, worktree)
    cli = cli_home.grants(capsule, folder)
    read, write = [*own_files(capsule, folder), *placement.read, *cli.read], [*cli.write]
    (read if "." in grants.filesystem.read_only else write).extend(placement.write)
    if not (worktree or grants.filesystem.scope or "." in grants.filesystem.read_only):
        write += spec.git_folders
    return SandboxSpec(
        name=capsule.name,
        capabilities=grants,
        work=placement.work,
        home=folder.home,
        tmp=folder.tmp,
        starts_processes=capsule.starts_processes,
        read=tuple(read),
        write=tuple(write),
        env=dict(placement.env + spec.env),
        withheld=spec.secrets.variables,
        stop_grace=spec.stop_grace,
        tmp_layer=tmp_layer,
        loopback=spec.loopback,
        closed=placement.closed,
        views=placement.views,
    )


def _denying(grants: Capabilities, secrets: tuple[str, ...], worktree: Worktree | None) -> Capabilities:
    """What is denied in a project is denied in a copy of it too."""
    deny = grants.filesystem.deny + secrets
    if worktree:
        deny += tuple(str(worktree.counterpart(Path(path).expanduser().resolve())) for path in deny)
    if deny == grants.filesystem.deny:
        return grants
    filesystem = grants.filesystem.model_copy(update={"deny": tuple(dict.fromkeys(deny))})
    return grants.model_copy(update={"filesystem": filesystem})


def own_files(capsule: Capsule, folder: JobFolder) -> list[Path]:
    """An agent's full command logs, and the artifacts of the capsule and its sub-capsules."""
    files = [folder.logs] if capsule.kind == "agent" else []
    files += [
        artifact.folder
        for artifact in capsule.artifacts
        if artifact.manifest.native or artifact.role == "skill"
    ]
    return files + [file for child in capsule.children for file in own_files(child, folder)]
