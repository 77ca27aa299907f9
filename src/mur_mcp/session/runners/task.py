"""One capsule on one task, whatever its kind."""

import time
from typing import Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.session.records.trace import elapsed_ms, uuid7_hex
from mur_mcp.session.runners.command import run_command
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement

EXIT_STATUS = {"done": "ok", "failed": "failed", "stopped": "canceled"}


class Runner(Protocol):
    """Does a task with one kind of capsule. `message` is the caller's word on a resumed job."""

    async def __call__(self, session: Session, task: str, message: str | None, /) -> Settlement: ...


def exit_status(settlement: Settlement) -> str:
    """Murmur's word for the ending."""
    if settlement.stop and settlement.stop.reason == "max_turns":
        return "max_turns_reached"
    return EXIT_STATUS[settlement.state]


async def run_task(session: Session, task: str) -> Settlement:
    started, task_id = time.monotonic(), f"tsk_{uuid7_hex()}"
    source = "spawn" if session.nested else "job"
    facts = {"task_id": task_id, "context_id": session.trace.session_id, "source": source}
    session.trace.write("task_start", **facts, capsule_name=session.capsule.name)
    await session.fire("task-start", **facts, input_bytes=len(task.encode()))
    status, run = "canceled", _runner_for(session.capsule)
    try:
        settlement = await run(session, task, None if session.nested else session.spec.message)
        status = exit_status(settlement)
        # A hook may send an agent back to work; the job's own bounds end that loop.
        while again := (await session.fire("task-end", task_id=task_id, exit_status=status)).reopen_task:
            if session.capsule.kind != "agent" or settlement.state != "done":
                break
            settlement = await run(session, task, again)
            status = exit_status(settlement)
    except Exception:
        status = "failed"
        raise
    finally:
        ending = {"exit_status": status, "duration_ms": elapsed_ms(started), "turns": session.totals.turns}
        session.trace.write("task_end", task_id=task_id, **ending)
    return settlement


def _runner_for(capsule: Capsule) -> Runner:
    """Each is imported on first use, since most servers run only commands."""
    if capsule.kind == "command":
        return run_command
    if capsule.agent_cli:
        from mur_mcp.session.runners.agent_cli import run_agent_cli

        return run_agent_cli
    if capsule.kind == "agent":
        from mur_mcp.session.agent.loop import run_loop

        return run_loop
    from mur_mcp.session.artifacts import run_script, run_tool

    return run_script if capsule.kind == "script" else run_tool
