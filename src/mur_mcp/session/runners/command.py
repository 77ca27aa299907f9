"""A command capsule's job: one command line."""

from mur_mcp.session.approval import authorize
from mur_mcp.session.commands import advice_on, run_traced, task_argv
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement


async def run_command(session: Session, line: str, message: str | None = None) -> Settlement:
    argv = task_argv(session.capsule, line)
    await authorize(session, argv[0], {"command": line})
    ended = await run_traced(session, argv, line, session.output)
    card = f"✗ failed with exit code {ended.code}" if ended.code else "✓ done"
    if ended.code and ended.resource_limit:
        card += f" · raise capabilities.resources.{ended.resource_limit}"
    return Settlement(
        "failed" if ended.code else "done",
        card,
        exit_code=ended.code,
        resource_limit=ended.resource_limit,
        advice=advice_on(session, ended, session.output),
    )
