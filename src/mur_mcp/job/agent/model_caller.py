"""Calls to the model: within the budget, on the record, and compacting a conversation that no longer fits."""

from collections.abc import Sequence

import anyio

from mur_mcp import models as llm
from mur_mcp.config.models import Model
from mur_mcp.job.agent.context import ContextGauge, as_text
from mur_mcp.job.agent.conversation import Conversation
from mur_mcp.job.agent.prefix import Prefix
from mur_mcp.job.agent.recorder import Recorder
from mur_mcp.job.seam import Warned
from mur_mcp.job.session import Session
from mur_mcp.models import ContextOverflow, Message, ReasoningRefused, Reply, Request
from mur_mcp.models.providers import is_ollama

_SHRINK_ATTEMPTS = 5
# Ollama makes room for a reply by forgetting the prompt, so a share of its context is kept free.
_OLLAMA_SHARE = 0.8
_MORE_CONTEXT = "restart Ollama with OLLAMA_CONTEXT_LENGTH=32768 or more, or set num_ctx in the Modelfile"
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
    """Gets one conversation its next reply."""

    def __init__(self, session: Session, prefix: Prefix, task: str, conversation: Conversation) -> None:
        assert session.capsule.manifest.inference
        self._inference = session.capsule.manifest.inference
        self._session, self._prefix, self._task, self._conversation = session, prefix, task, conversation
        self._gauge = ContextGauge()
        # The tokens that Ollama has room for, once it has said so or cut a request.
        self._ollama_room: int | None = None

    async def next_reply(self) -> Reply:
        if self._nearly_full():
            await self._compact()
        for _ in range(_SHRINK_ATTEMPTS - 1):
            only_the_task = [message.text for message in self._conversation.messages] == [self._task]
            try:
                reply = await self._ask()
                if only_the_task or not reply.context_full:
                    return reply
            except ReasoningRefused:
                self._conversation.forget_reasoning()
                continue
            except ContextOverflow:
                if only_the_task:
                    raise
            await self._compact()
        return await self._ask()

    async def _ask(self) -> Reply:
        request = Request(self._prefix.system, self._conversation.messages, self._prefix.tools)
        reply = await self._complete(request, Recorder(self._session), self._gauge)
        self._gauge.count(request, reply)
        return reply

    def _nearly_full(self) -> bool:
        tokens = self._gauge.estimate(self._conversation.messages)
        if self._ollama_room and tokens >= self._ollama_room * _OLLAMA_SHARE:
            what = f"the conversation was compacted to fit Ollama's context of {self._ollama_room} tokens"
            self._session.host.emit(Warned(f"{what} — {_MORE_CONTEXT}"))
            return True
        window = llm.context_window(self._session.capsule.models[0]) if tokens else None
        return bool(window and tokens >= window * self._inference.compaction.threshold)

    async def _complete(self, request: Request, recorder: Recorder, gauge: ContextGauge) -> Reply:
        session, inference = self._session, self._inference
        await session.host.permit_model_call()
        try:
            reply = await session.machine.llm.complete(
                session.capsule.models,
                request,
                recorder,
                first_delta=inference.first_delta_timeout_secs,
                idle=inference.idle_timeout_secs,
                on_wait=recorder.waiting,
            )
        except anyio.get_cancelled_exc_class():
            recorder.cut_short()
            raise
        session.totals.input_tokens += reply.input_tokens
        session.totals.output_tokens += reply.output_tokens
        if is_ollama(reply.model):
            self._ollama_room = self._ollama_room or await session.machine.llm.ollama_context(reply.model)
            if gauge.was_cut(request, reply):
                raise self._cut_by_ollama(reply.model, reply.input_tokens)
        return reply

    def _cut_by_ollama(self, model: Model, tokens_read: int) -> ContextOverflow:
        """The reply answers a request that the model never saw whole, so nothing of it is kept."""
        self._session.output.clear()
        self._session.trace.write("context_truncated", model=model.model, input_tokens=tokens_read)
        what = f"Ollama cut a request to fit the context of {model.model}"
        self._session.host.emit(Warned(f"{what}, so its reply was dropped — {_MORE_CONTEXT}"))
        return ContextOverflow("E-LLM-003", f"{what}: it read only {tokens_read} tokens", _MORE_CONTEXT)

    async def _compact(self) -> None:
        session, messages, tokens = self._session, self._conversation.messages, self._gauge.tokens
        effects = await session.fire(
            "compaction",
            messages=messages,
            session_tokens=tokens,
            threshold=self._inference.compaction.threshold,
            model=session.capsule.models[0].model,
            system_prompt=self._prefix.system,
        )
        self._conversation.replace(effects.replace_context or [await self._digest(messages)])
        session.trace.write("compaction", tokens_before=tokens, messages_before=len(messages))
        self._gauge = ContextGauge()

    async def _digest(self, messages: Sequence[Message]) -> Message:
        """The task word for word, the model's notes on the work, and the last step."""
        record = "\n\n".join(map(as_text, messages)).removeprefix(f"user: {self._task}")
        size, notes = min(len(record) // 2, 2 * (self._ollama_room or len(record))), ""
        for _ in range(_SHRINK_ATTEMPTS):
            request = Request(_SUMMARIZE, [Message(role="user", text=clip(record, size))], ())
            try:
                reply = await self._complete(request, Recorder(self._session, shown=False), ContextGauge())
            except ContextOverflow:
                size //= 2
            else:
                notes = reply.message.text + (
                    "" if reply.ending == "end_turn" else "\n[these notes were cut short]"
                )
                break
        text = (
            f"{self._task}\n\n[The conversation so far was compacted to fit. "
            f"Notes on it:]\n{clip(notes, max(size // 2, 1000))}"
            f"\n\n[It ended with:]\n{record[len(record) - min(size // 4, 8000) :]}"
        )
        return Message(role="user", text=text)
