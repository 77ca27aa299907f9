"""What a job's sandbox needs beyond the capsule's own grants."""

from pathlib import Path

from mur_mcp.config.capsule import Capsule
from mur_mcp.host import SandboxSpec
from mur_mcp.session.admission import effective_capabilities
from mur_mcp.session.records.folder import JobFolder
from mur_mcp.session.seam import JobSpec
from mur_mcp.session.workspace.worktree import Worktree


def sandbox_spec(spec: JobSpec, folder: JobFolder, work: Path, worktree: Worktree | None) -> SandboxSpec:
    capsule = spec.capsule
    grants = effective_capabilities(capsule)
    if spec.secrets.files:
        filesystem = grants.filesystem.model_copy(
            update={"deny": grants.filesystem.deny + spec.secrets.files}
        )
        grants = grants.model_copy(update={"filesystem": filesystem})
    read, write = own_files(capsule, folder), []
    env = dict(spec.env)
    if worktree:
        read += [worktree.root, worktree.base.repository.common_dir / "objects"]
        if "." not in grants.filesystem.read_only:
            write.append(worktree.root / ".git")
    if capsule.agent_cli:
        from mur_mcp.llm import agent_cli

        login = agent_cli.login(capsule.agent_cli)
        read, write, env = [*read, *login.read], [*write, *login.write], env | login.env
    return SandboxSpec(
        name=capsule.name,
        capabilities=grants,
        work=work,
        home=folder.home,
        tmp=folder.tmp,
        starts_processes=capsule.starts_processes,
        read=tuple(read),
        write=tuple(write),
        env=env,
        withheld=spec.secrets.variables,
    )


def own_files(capsule: Capsule, folder: JobFolder) -> list[Path]:
    """An agent's full command logs, and the artifacts of the capsule and its sub-capsules."""
    files = [folder.logs] if capsule.kind == "agent" else []
    files += [
        artifact.folder
        for artifact in capsule.artifacts
        if artifact.manifest.native or artifact.role == "skill"
    ]
    return files + [file for child in capsule.children for file in own_files(child, folder)]
