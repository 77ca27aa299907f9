"""Calls to the model: within the budget, on the record, and compacting a conversation that no longer fits."""

import json
from collections.abc import Sequence

from mur_mcp import llm
from mur_mcp.llm import ContextOverflow, Message, Reply, Request, ToolSpec
from mur_mcp.session.agent.conversation import Conversation
from mur_mcp.session.agent.recorder import Recorder
from mur_mcp.session.session import Session

_SHRINK_ATTEMPTS = 5
_SUMMARIZE = (
    "The record below is an agent's work so far. Write the notes that it needs to carry on: what was done, "
    "what was learned, which files changed, any instructions it was given, and what remains. Be brief."
)


def clip(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    return (
        f"{text[: size // 2]}\n[… {len(text) - size} characters left out …]\n{text[len(text) - size // 2 :]}"
    )


class ModelCaller:
    def __init__(self, session: Session, system: str, task: str, conversation: Conversation) -> None:
        assert session.capsule.manifest.inference
        self._inference = session.capsule.manifest.inference
        self._session, self._system, self._task, self._conversation = session, system, task, conversation
        self._tokens = 0

    async def next_reply(self, tools: Sequence[ToolSpec]) -> Reply:
        if self._nearly_full():
            await self._compact()
        for attempts_left in reversed(range(_SHRINK_ATTEMPTS)):
            request = Request(self._system, self._conversation.messages, tools)
            try:
                reply = await self._complete(request, Recorder(self._session))
                break
            except ContextOverflow:
                if not attempts_left or [message.text for message in request.messages] == [self._task]:
                    raise
                await self._compact()
        self._tokens = reply.input_tokens + reply.output_tokens
        return reply

    def _nearly_full(self) -> bool:
        window = llm.context_window(self._session.capsule.models[0]) if self._tokens else None
        return bool(window and self._tokens >= window * self._inference.compaction.threshold)

    async def _complete(self, request: Request, recorder: Recorder) -> Reply:
        session, inference = self._session, self._inference
        await session.host.permit_model_call()
        reply = await session.machine.llm.complete(
            session.capsule.models,
            request,
            recorder,
            first_delta=inference.first_delta_timeout_secs,
            idle=inference.idle_timeout_secs,
        )
        session.totals.input_tokens += reply.input_tokens
        session.totals.output_tokens += reply.output_tokens
        return reply

    async def _compact(self) -> None:
        session, messages = self._session, self._conversation.messages
        effects = await session.fire(
            "compaction",
            messages=messages,
            session_tokens=self._tokens,
            threshold=self._inference.compaction.threshold,
            model=session.capsule.models[0].model,
            system_prompt=self._system,
        )
        self._conversation.replace(effects.replace_context or [await self._digest(messages)])
        session.trace.write("compaction", tokens_before=self._tokens, messages_before=len(messages))
        self._tokens = 0

    async def _digest(self, messages: Sequence[Message]) -> Message:
        """The task word for word, the model's notes on the work, and the last step."""
        record = "\n\n".join(map(_as_text, messages)).removeprefix(f"user: {self._task}")
        size, notes = len(record) // 2, ""
        for _ in range(_SHRINK_ATTEMPTS):
            request = Request(_SUMMARIZE, [Message(role="user", text=clip(record, size))], ())
            try:
                reply = await self._complete(request, Recorder(self._session, shown=False))
            except ContextOverflow:
                size //= 2
            else:
                notes = reply.message.text + (
                    "" if reply.ending == "end_turn" else "\n[these notes were cut short]"
                )
                break
        text = (
            f"{self._task}\n\n[The conversation so far was compacted to fit. "
            f"Notes on it:]\n{clip(notes, size // 2)}"
            f"\n\n[It ended with:]\n{record[len(record) - min(size // 4, 8000) :]}"
        )
        return Message(role="user", text=text)


def _as_text(message: Message) -> str:
    calls = "".join(f"\ncalls {call.name} {json.dumps(call.arguments)}" for call in message.tool_calls)
    return f"{message.role}: {message.text}{calls}"
