"""`doctor`: what this host enforces, and every setting that has no effect."""

from typing import Any

import typer

from mur_mcp.cli.common import Json, show, supervised
from mur_mcp.config import agent_clis
from mur_mcp.errors import MurError, storage_error
from mur_mcp.runs.supervisor import Supervisor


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
