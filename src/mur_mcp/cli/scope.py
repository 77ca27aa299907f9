"""`run --explain-scope`: what would be enforced on a capsule."""

from pathlib import Path
from typing import Any

from mur_mcp.cli.common import tell
from mur_mcp.config.catalog import Entry
from mur_mcp.errors import MurError
from mur_mcp.job.sandboxing import effective_capabilities
from mur_mcp.runs.supervisor import Supervisor


async def explain(supervisor: Supervisor, name: str, file: Path | None, cwd: Path | None) -> dict[str, Any]:
    catalog = supervisor.catalog()
    entry = Entry(name, "capsule", file) if file else catalog.entry(name)
    capsule = catalog.declared(entry)
    try:
        capsule = catalog.resolved(entry)
    except MurError as error:
        tell(f"as it stands it cannot start: {error}")
    host, work = supervisor.machine.host, (cwd or catalog.home.runs).absolute()
    grants = await host.explain(
        effective_capabilities(capsule), work, starts_processes=capsule.starts_processes
    )
    tell(*grants["warnings"], *capsule.warnings)
    return grants


def scope_text(grants: dict[str, Any]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            return "".join(f"\n  {key}: {shown(inner)}" for key, inner in value.items())
        return (
            (", ".join(value) or "none")
            if isinstance(value, list | tuple)
            else str(value).replace("None", "none")
        )

    return "\n".join(f"{key}: {shown(value)}" for key, value in grants.items() if key != "warnings")
