"""The agent loop: ask the model, run its calls, and go on until it is done or a bound stops it."""

import anyio

from mur_mcp.config.limits import ITERATION_CEILING
from mur_mcp.errors import MurError
from mur_mcp.llm import Reply
from mur_mcp.session.agent.conversation import Conversation
from mur_mcp.session.agent.model_caller import ModelCaller
from mur_mcp.session.agent.prompt import system_prompt
from mur_mcp.session.agent.stops import interrupted, out_of_tokens, out_of_turns
from mur_mcp.session.agent.tools.toolbox import Toolbox
from mur_mcp.session.seam import Iterated
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement, Stop, Stopped


async def run_loop(session: Session, task: str, message: str | None) -> Settlement:
    conversation = Conversation(session.output.path.with_name("conversation.jsonl"), task, message)
    caller = ModelCaller(session, system_prompt(session), task, conversation)
    async with anyio.create_task_group() as background:
        try:
            await _iterate(session, conversation, caller, Toolbox(session, background))
            settlement = Settlement.done()
        except Stopped as stopped:
            settlement = Settlement.stopped(stopped.stop, session.totals.turns)
        except MurError as error:
            session.folder.log(str(error))
            settlement = Settlement.failed(error)
        background.cancel_scope.cancel()
    return settlement


async def _iterate(session: Session, conversation: Conversation, caller: ModelCaller, tools: Toolbox) -> None:
    assert session.capsule.manifest.inference
    max_turns = session.capsule.manifest.inference.max_turns
    for _ in range(min(max_turns or ITERATION_CEILING, ITERATION_CEILING)):
        for note in tools.shell.take_notes():
            conversation.tell(note)
        reply = await caller.next_reply(tools.offered())
        if reply.message.text or reply.message.tool_calls:
            conversation.add(reply.message)
        await _record(session, reply)
        match reply.ending:
            case "tool_call":
                await tools.run(reply.message.tool_calls, conversation.add)
            case "bad_call":
                conversation.tell(f"Your tool call was not run: {reply.detail}")
            case "interrupted":
                raise Stopped(interrupted(session, reply.bound, reply.bound_seconds))
            case "max_tokens":
                raise Stopped(out_of_tokens(session))
            case "refusal":
                raise MurError("E-RUN-007", "the model declined the task", "reword it, or use another model")
            case "end_turn" if not await tools.shell.wait_for_note():
                return
    if max_turns and max_turns <= ITERATION_CEILING:
        raise Stopped(out_of_turns(session))
    raise Stopped(Stop("iteration_ceiling", f"continue it: {session.spec.resume_with}"))


async def _record(session: Session, reply: Reply) -> None:
    calls = reply.message.tool_calls
    facts = {
        "turn": session.totals.turns,
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "decision": reply.ending if reply.ending in ("tool_call", "end_turn") else "text",
        "tool_name": calls[0].name if calls else None,
    }
    session.totals.turns += 1
    session.host.emit(Iterated(session.totals.turns))
    session.trace.write(
        "inference", **facts, model=reply.model.model, ending=reply.ending, detail=reply.detail or None
    )
    if reply.ending == "interrupted" and not reply.message.text:
        # The text on show is an earlier, whole reply; it must not read as the one that was cut.
        session.output.clear()
    await session.fire("inference", **facts, output=reply.message.text)
