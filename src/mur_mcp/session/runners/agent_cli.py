"""`transport: process`: an agent CLI that runs its own loop, inside the job's sandbox."""

import math
from dataclasses import replace
from typing import Any

import anyio

from mur_mcp.config.capabilities import SHELLS
from mur_mcp.errors import MurError
from mur_mcp.llm import agent_cli
from mur_mcp.session.agent.recorder import Recorder
from mur_mcp.session.agent.stops import interrupted, out_of_turns
from mur_mcp.session.agent.tools.toolbox import signature
from mur_mcp.session.commands import advice_on
from mur_mcp.session.records.output_log import OutputLog
from mur_mcp.session.seam import Acted
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement, Stop


async def run_agent_cli(session: Session, task: str, message: str | None) -> Settlement:
    capsule, inference = session.capsule, session.capsule.manifest.inference
    program = capsule.agent_cli
    assert inference and program
    saved_id = session.output.path.with_name("cli-session")
    earlier = saved_id.read_text() if saved_id.exists() else None
    argv, stdin = agent_cli.launch(
        program,
        task=(message or "Continue from where you stopped.")
        if earlier
        else "\n\n".join(filter(None, (task, message))),
        system=capsule.system_prompt,
        model=capsule.models[0].model,
        resume=earlier,
        max_turns=inference.max_turns,
        budget_usd=await session.host.permit_model_call() if capsule.billable else None,
        confined=session.sandbox.effective_grants["achieved_containment"] == "scoped",
        may_use_shell=bool(set(SHELLS) & set(capsule.manifest.capabilities.shell.allow)),
    )
    send_call, calls = anyio.create_memory_object_stream[tuple[str, dict[str, Any]]](math.inf)
    transcript = agent_cli.Transcript(program, Recorder(session), lambda *call: send_call.send_nowait(call))
    turns_before = session.totals.turns

    def feed(data: bytes) -> None:
        known = transcript.session
        transcript.feed(data)
        session.totals.turns = turns_before + transcript.turns
        if transcript.session and transcript.session != known:
            saved_id.write_text(transcript.session)

    async def watch_calls() -> None:
        async for name, arguments in calls:
            session.totals.tool_calls += 1
            session.trace.write(
                "tool_call", turn=session.totals.turns, tool_name=name, input=str(arguments)[:4096]
            )
            session.host.emit(Acted(frozenset({signature(name, arguments)}), advanced=False))
            await session.host.permit_model_call()

    with OutputLog(session.folder.logs / "agent-cli.log") as errors, calls:
        process = await session.sandbox.spawn(argv, stdin=stdin, split_stderr=True)
        async with anyio.create_task_group() as watching:
            watching.start_soon(watch_calls)
            with send_call:
                ended = await process.pump(feed, errors.write)
                feed(b"\n")
        verdict, detail = transcript.verdict(ended.code)
        session.output.clear()
        session.output.write_text(transcript.text)
        settlement = _settle(session, program, verdict, detail, errors.tail(500))
        return replace(
            settlement, resource_limit=ended.resource_limit, advice=advice_on(session, ended, errors)
        )


def _settle(session: Session, program: str, verdict: str, detail: str, stderr: str) -> Settlement:
    turns = session.totals.turns
    match verdict:
        case "done":
            return Settlement.done()
        case "interrupted":
            return Settlement.stopped(interrupted(session, None, None), turns)
        case "max_turns":
            return Settlement.stopped(out_of_turns(session), turns)
        case "cost_usd":
            return Settlement.stopped(Stop("cost_usd", f"continue it: {session.spec.resume_with}"), turns)
    return Settlement.failed(MurError("E-RUN-007", f"{program} failed: {detail} {stderr}".strip()))
