"""A command capsule's job: one command line."""

from functools import partial

from mur_mcp.job.commands import advice_on, run_traced, task_argv
from mur_mcp.job.runners.service import ServiceWatch
from mur_mcp.job.seam import EndState, Settlement
from mur_mcp.job.session import Session


async def run_command(session: Session, line: str, message: str | None = None) -> Settlement:
    argv = task_argv(session.capsule, line)
    await session.approvals.authorize(argv[0], {"command": line})
    state: EndState
    own = not session.nested
    run = partial(run_traced, session, argv, line, session.output, terminal=own and session.spec.terminal)
    if own and (readiness := session.spec.ready):
        service = ServiceWatch(readiness, session.sandbox, session.output, session.host)
        ended = await service.during(run)
        state, card = "failed", service.card_for_exit(ended.code)
    else:
        ended = await run()
        state, card = (
            ("failed", f"✗ failed with exit code {ended.code}") if ended.code else ("done", "✓ done")
        )
    if ended.code and ended.resource_limit:
        card += f" · raise capabilities.resources.{ended.resource_limit}"
    return Settlement(
        state,
        card,
        exit_code=ended.code,
        resource_limit=ended.resource_limit,
        advice=advice_on(session, ended, session.output),
    )
