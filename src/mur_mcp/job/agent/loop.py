"""The agent loop: ask the model, run its calls, and go on until it is done or a bound stops it."""

from dataclasses import replace
from functools import partial

import anyio

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.limits import ITERATION_CEILING
from mur_mcp.errors import MurError
from mur_mcp.files import fingerprint
from mur_mcp.job.agent.conversation import Conversation, ModelCaller
from mur_mcp.job.agent.prompt import settle_prefix
from mur_mcp.job.agent.recorder import AgentRecorder, Mask
from mur_mcp.job.agent.stops import AgentStops, non_answer
from mur_mcp.job.agent.toolbox import Toolbox
from mur_mcp.job.agent.tools import ShellTools, artifact_tools, file_tools, spawn_tool, team_tools
from mur_mcp.job.artifacts import Artifacts
from mur_mcp.job.commands import Commands
from mur_mcp.job.seam import Settlement, Stopped
from mur_mcp.job.session import Session
from mur_mcp.models.client import ModelChain
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.sandbox import Sandbox


async def run_loop(session: Session, task: str, message: str | None) -> Settlement:
    """Puts the agent together from the session's parts, and runs it."""
    capsule, sandbox, machine, folder = session.capsule, session.sandbox, session.machine, session.folder
    manifest, host, totals = capsule.manifest, session.host, session.totals
    output, trace = session.output, session.trace
    conversation = Conversation(output.path.with_name("conversation.jsonl"), task, message)
    record = AgentRecorder(output, trace, manifest.trace, totals, host.emit, session.fire, Mask())
    session.approvals.show_refusals()

    async def run_child(child: Capsule, confined: Sandbox, output: OutputLog, task: str) -> Settlement:
        return await session.run_task(replace(session, capsule=child, sandbox=confined, output=output), task)

    async with anyio.create_task_group() as background:
        try:
            commands = Commands(sandbox, trace, totals, session.fire)
            shell = ShellTools(capsule, commands, folder.logs, machine.clock, record, background)
            own_tools = [
                *file_tools(sandbox, machine.in_thread),
                *team_tools(host, session.request_input, sandbox.cwd, session.spec.in_fleet),
                spawn_tool(capsule.children, sandbox, folder, record.warn, run_child),
                *shell.tools(),
                *artifact_tools(Artifacts.of(session)),
            ]
            files = partial(machine.in_thread, fingerprint, sandbox.on_host(sandbox.cwd))
            tools = Toolbox(own_tools, session.approvals, record, files)
            advice = ""
            if capsule.mcp_servers:
                from mur_mcp.job.agent.mcp_client import McpHost

                servers = McpHost(sandbox, machine.llm, machine.clock, folder.logs, record, background)
                advice = await servers.connect(capsule, tools)
            file = output.path.with_name("prefix.json")
            prefix = await machine.in_thread(settle_prefix, file, capsule, sandbox, tools.offered(), advice)
            chain = ModelChain(machine.llm, capsule.models, capsule.inference)
            for driver in capsule.artifacts_of("driver"):
                from mur_mcp.job.agent.driver import ask_driver  # loads the gateway

                chain.driver = partial(ask_driver, Artifacts.of(session), driver)
            caller = ModelCaller(chain, host.permit_model_call, record, prefix, conversation)
            await _iterate(caller, tools, shell, record, AgentStops(capsule, session.spec.resume_with))
            settlement = Settlement.done()
        except Stopped as stopped:
            settlement = Settlement.stopped(stopped.stop, totals.turns)
        except MurError as error:
            folder.log(str(error))
            settlement = Settlement.failed(error)
        background.cancel_scope.cancel()
    return settlement


async def _iterate(
    caller: ModelCaller, tools: Toolbox, shell: ShellTools, record: AgentRecorder, stops: AgentStops
) -> None:
    conversation, max_turns, reminded = caller.conversation, stops.capsule.inference.max_turns, False
    for _ in range(min(max_turns or ITERATION_CEILING, ITERATION_CEILING)):
        for note in shell.take_notes():
            conversation.tell(note)
        reply = record.settled(await caller.next_reply())
        if reply.message.text.strip() or reply.message.tool_calls:
            conversation.add(reply.message)
        await record.replied(reply)
        stops.require_whole(reply, record.output)
        if reply.ending == "tool_call":
            reminded = False
            await tools.run(reply.message.tool_calls, conversation.add)
        elif reply.ending == "bad_call":
            conversation.tell(f"Your tool call was not run: {reply.detail}")
        elif reply.ending == "end_turn" and not await shell.wait_for_note():
            if not (missing := non_answer(reply.message.text, [tool.name for tool in tools.offered()])):
                return
            if reminded:
                raise Stopped(stops.stop("no_answer", f"twice the model {missing.what}; use another"))
            reminded = True
            conversation.tell(missing.reminder)
    bounded = max_turns and max_turns <= ITERATION_CEILING
    raise Stopped(stops.out_of_turns() if bounded else stops.stop("iteration_ceiling"))
