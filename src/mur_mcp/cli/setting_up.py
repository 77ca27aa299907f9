"""Commands for setting up: the catalog, artifacts, and what this host enforces."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mur_mcp.cli.common import Capsules, Json, show, supervised, tell
from mur_mcp.config import agent_clis
from mur_mcp.config.catalog import Entry
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, storage_error
from mur_mcp.job.admission import effective_capabilities
from mur_mcp.runs.listing import list_catalog
from mur_mcp.runs.replies import wording
from mur_mcp.runs.supervisor import Supervisor


def catalog(
    name: Annotated[str | None, typer.Argument()] = None, capsules: Capsules = None, as_json: Json = False
) -> None:
    """List capsules and fleets, and why one cannot start."""
    listing = supervised(lambda supervisor: list_catalog(supervisor, name, None, paged=False), capsules)
    show(listing, as_json, wording.catalog_text)


def install(
    source: Annotated[Path, typer.Argument(exists=True, help="FILE.mur.zip, or a folder.")],
    as_json: Json = False,
) -> None:
    """Install a tool, hook, skill or script capsule."""
    from mur_mcp.config.install import install

    home = Home.from_environment()
    home.create_private()
    manifest, folder = install(source, home.artifacts)
    installed = {"name": manifest.name, "version": manifest.version, "folder": str(folder)}
    show(installed, as_json, "installed {name} {version} in {folder}".format_map)


def doctor(as_json: Json = False) -> None:
    """Say what this host enforces, what it does not, and the fix."""
    report = supervised(_examine)
    show(report, as_json, _report_text)
    raise typer.Exit(int(not report["ready"]))


async def _examine(supervisor: Supervisor) -> dict[str, Any]:
    from mur_mcp.sandbox.doctor import diagnose

    catalog, findings, problems, ready = supervisor.catalog(), [], [], True
    try:
        findings = await diagnose(supervisor.machine.host, catalog.home.runs)
        catalog.home.require_room()
        problems += catalog.problems()
        problems += [] if catalog.settings.default_model else agent_clis.selecting_lines(catalog.home)
        problems += await supervisor.engine.executor(catalog).admit(catalog.capsule("shell"))
        await supervisor.recent()
    except MurError as error:
        problems, ready = [*problems, str(error)], False
    except OSError as error:
        problems, ready = [*problems, str(storage_error(error, catalog.home.private))], False
    return {
        "findings": [finding._asdict() for finding in findings],
        "ready": ready,
        "problems": list(dict.fromkeys(problems)),
        "log": str(catalog.home.log),
    }


def _report_text(report: dict[str, Any]) -> str:
    lines = []
    for finding in report["findings"]:
        mark, lead = ("✓", "") if finding["enforced"] else ("✗", "not enforced: ")
        lines.append(f"{mark} {finding['topic']:<15}{lead}{finding['detail']}")
        lines += [f"{'':<17}fix: {finding['fix']}"] if finding["fix"] else []
    verdict = "Jobs can run here." if report["ready"] else "Jobs cannot run here."
    return "\n".join([*lines, *report["problems"], f"The server's log: {report['log']}", verdict])


async def explain(supervisor: Supervisor, name: str, file: Path | None, cwd: str | None) -> dict[str, Any]:
    catalog = supervisor.catalog()
    entry = Entry(name, "capsule", file) if file else catalog.entry(name)
    capsule = catalog.declared(entry)
    try:
        capsule = catalog.resolved(entry)
    except MurError as error:
        tell(f"as it stands it cannot start: {error}")
    host, work = supervisor.machine.host, Path(cwd or catalog.home.runs)
    capabilities = effective_capabilities(capsule)
    grants = await host.explain(capabilities, work, starts_processes=capsule.starts_processes)
    tell(*grants["warnings"], *capsule.warnings)
    return grants


def scope_text(grants: dict[str, Any]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            return "".join(f"\n  {key}: {shown(inner)}" for key, inner in value.items())
        if isinstance(value, list | tuple):
            return ", ".join(value) or "none"
        return "none" if value is None else str(value)

    return "\n".join(f"{key}: {shown(value)}" for key, value in grants.items() if key != "warnings")
