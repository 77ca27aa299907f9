"""One capsule on one task, whatever its kind."""

import time
from typing import Protocol

from mur_mcp.config.capsule import Capsule
from mur_mcp.job.commands import run_command
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Session
from mur_mcp.records.folder import elapsed_ms, uuid7_hex

EXIT_STATUS = {"done": "ok", "failed": "failed", "stopped": "canceled"}


class Runner(Protocol):
    """Does a task with one kind of capsule. `message` is the caller's word on a resumed job."""

    async def __call__(self, session: Session, task: str, message: str | None, /) -> Settlement: ...


def exit_status(settlement: Settlement) -> str:
    """Murmur's word for the ending."""
    if settlement.stop and settlement.stop.reason == "max_turns":
        return "max_turns_reached"
    return EXIT_STATUS[settlement.state]


async def run_session(session: Session) -> Settlement:
    """The job's own task, between the records and hooks of its start and end."""
    started, capsule = time.monotonic(), session.capsule
    manifest = capsule.manifest
    model = capsule.models[0].model if capsule.models else ""
    session.folder.log(
        f"{session.trace.session_id}: {capsule.name} {manifest.version} in {session.sandbox.cwd}",
        *capsule.warnings,
        *capsule.stale,
        *session.sandbox.warnings,
    )
    identity = {"capsule_name": capsule.name, "capsule_version": manifest.version, "model": model}
    session.trace.write(
        "session_start",
        **identity,
        max_turns=manifest.inference and manifest.inference.max_turns,
        deadline_secs=session.spec.deadline and round(session.spec.deadline[0], 3),
        tools_declared=capsule.tools,
        containment_achieved=session.sandbox.containment,
        effective_grants=session.sandbox.effective_grants,
    )
    await session.fire("stage", shell_allow=list(manifest.capabilities.shell.allow))
    await session.fire(
        "session-start", **identity, session_id=session.trace.session_id, capabilities=capsule.tools
    )
    settlement = await run_task(session, session.spec.task)
    ending = {"duration_ms": elapsed_ms(started), "exit_status": exit_status(settlement)}
    await session.fire("session-end", **session.totals.as_fields(), **ending)
    return settlement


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
        from mur_mcp.job.runners.agent_cli.runner import run_agent_cli

        return run_agent_cli
    if capsule.kind == "agent":
        from mur_mcp.job.agent.loop import run_loop

        return run_loop
    from mur_mcp.job.artifacts import run_script, run_tool

    return run_script if capsule.kind == "script" else run_tool
