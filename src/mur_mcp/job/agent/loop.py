"""The agent loop: ask the model, run its calls, and go on until it is done or a bound stops it."""

from dataclasses import replace

import anyio

from mur_mcp.config.limits import ITERATION_CEILING
from mur_mcp.errors import MurError
from mur_mcp.job.agent.answers import non_answer
from mur_mcp.job.agent.conversation import Conversation
from mur_mcp.job.agent.masking import Mask
from mur_mcp.job.agent.model_caller import ModelCaller
from mur_mcp.job.agent.prefix import settle_prefix
from mur_mcp.job.agent.stops import interrupted, no_answer, out_of_context, out_of_tokens, out_of_turns
from mur_mcp.job.agent.tools.toolbox import Toolbox
from mur_mcp.job.seam import Iterated, Settlement, Stop, Stopped
from mur_mcp.job.session import Session
from mur_mcp.models import Reply
from mur_mcp.records.text import one_line


async def run_loop(session: Session, task: str, message: str | None) -> Settlement:
    conversation = Conversation(session.output.path.with_name("conversation.jsonl"), task, message)
    session.approvals.show_refusals()
    async with anyio.create_task_group() as background:
        try:
            tools = Toolbox(session, background)
            await tools.connect()
            caller = ModelCaller(session, await settle_prefix(session, tools.offered()), task, conversation)
            await _iterate(session, conversation, caller, tools)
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
    max_turns, reminded = session.capsule.manifest.inference.max_turns, False
    for _ in range(min(max_turns or ITERATION_CEILING, ITERATION_CEILING)):
        for note in tools.shell.take_notes():
            conversation.tell(note)
        reply = _masked(session, await caller.next_reply(), tools.mask)
        if reply.message.text.strip() or reply.message.tool_calls:
            conversation.add(reply.message)
        await _record(session, reply)
        _require_whole(session, reply)
        if reply.ending == "tool_call":
            reminded = False
            await tools.run(reply.message.tool_calls, conversation.add)
        elif reply.ending == "bad_call":
            conversation.tell(f"Your tool call was not run: {reply.detail}")
        elif reply.ending == "end_turn" and not await tools.shell.wait_for_note():
            if not (missing := non_answer(reply.message.text, [tool.name for tool in tools.offered()])):
                return
            if reminded:
                raise Stopped(no_answer(session, missing.what))
            reminded = True
            conversation.tell(missing.reminder)
    if max_turns and max_turns <= ITERATION_CEILING:
        raise Stopped(out_of_turns(session))
    raise Stopped(Stop("iteration_ceiling", f"continue it: {session.spec.resume_with}"))


def _masked(session: Session, reply: Reply, mask: Mask) -> Reply:
    """The model is never shown a secret, but may have had one from its task."""
    if (text := mask(reply.message.text)) == reply.message.text:
        return reply
    session.output.clear()
    session.output.write_text(text)
    return replace(reply, message=reply.message.model_copy(update={"text": text, "private": ""}))


def _require_whole(session: Session, reply: Reply) -> None:
    match reply.ending:
        case "interrupted":
            raise Stopped(interrupted(session, reply.bound, reply.bound_seconds, reply.provider_error))
        case "max_tokens":
            raise Stopped(out_of_context(session) if reply.context_full else out_of_tokens(session))
        case "refusal":
            reason = one_line(reply.message.text, 200) or reply.detail
            raise MurError(
                "E-RUN-007", f"the model declined the task: {reason}", "reword it, or use another model"
            )


async def _record(session: Session, reply: Reply) -> None:
    text, calls = reply.message.text, reply.message.tool_calls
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
    # An earlier reply's text stays on show while tools run, but must not read as this one's.
    if not (text or calls):
        session.output.clear()
    await session.fire("inference", **facts, output=text)
