"""An agent's conversation: saved as it grows, so that any ending can be resumed, and compacted to fit."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.config.models import Model
from mur_mcp.files import write_whole
from mur_mcp.job.agent.recorder import AgentRecorder
from mur_mcp.models.client import ModelChain
from mur_mcp.models.messages import (
    ContextOverflow,
    Message,
    ModelReply,
    ModelRequest,
    ReasoningRefused,
    ToolCall,
)
from mur_mcp.models.prices import context_window
from mur_mcp.models.providers import is_ollama

_INTERRUPTED = "The job was interrupted before this call finished. It may have run in part, or not at all."
_CONTINUE = "Continue from where you stopped."


def _line(message: Message) -> bytes:
    return message.model_dump_json(exclude_defaults=True).encode() + b"\n"


class Conversation:
    """Only ever added to, until it is compacted: providers sign and cache what came before."""

    def __init__(self, path: Path, task: str, message: str | None) -> None:
        self._path, self.task = path, task
        # What follows the last newline was cut by a crash.
        saved = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        self.messages = list(map(Message.model_validate_json, saved)) or [Message(role="user", text=task)]
        self.replace(self.messages)
        for call in self._unanswered():
            self.add(Message(role="tool", text=_INTERRUPTED, tool_call_id=call.id, is_error=True))
        if message or self.messages[-1].role == "assistant":
            self.tell(message or _CONTINUE)

    def add(self, message: Message) -> None:
        with self._path.open("ab") as file:
            file.write(_line(message))
        self.messages.append(message)

    def tell(self, text: str) -> None:
        self.add(Message(role="user", text=text))

    def replace(self, messages: Sequence[Message]) -> None:
        write_whole(self._path, b"".join(map(_line, messages)))
        self.messages = list(messages)

    def forget_reasoning(self) -> None:
        self.replace([message.model_copy(update={"private": ""}) for message in self.messages])

    def _unanswered(self) -> list[ToolCall]:
        answered = set()
        for message in reversed(self.messages):
            if message.role != "tool":
                return [call for call in message.tool_calls if call.id not in answered]
            answered.add(message.tool_call_id)
        return []


_CHARS_PER_TOKEN = 4
# Ollama cuts a prompt to no less than half of its smallest default context, of 2,048.
_LEAST_CUT_TOKENS = 1000
# A tokenizer gives nearly every word a token or more.
_TOKENS_PER_WORD = 0.9
_WORD = re.compile(r"\w+")


def as_text(message: Message) -> str:
    calls = "".join(
        f"\ncalls {call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in message.tool_calls
    )
    return f"{message.role}: {message.text}{calls}"


def _least_tokens(request: ModelRequest) -> int:
    texts = (request.system, *map(as_text, request.messages))
    return round(sum(len(_WORD.findall(text)) for text in texts) * _TOKENS_PER_WORD)


class ContextGauge:
    """Follows one conversation by the token counts of its replies."""

    def __init__(self) -> None:
        self.tokens = 0
        self._counted_messages = 0
        # How many more tokens than its words the conversation is known to have.
        self._surplus = 0

    def count(self, request: ModelRequest, reply: ModelReply) -> None:
        self.tokens = reply.input_tokens + reply.output_tokens
        self._counted_messages = len(request.messages) + 1

    def estimate(self, messages: Sequence[Message]) -> int:
        """The last count, and what has been added since. 0 before there is a count."""
        added = sum(len(message.text) for message in messages[self._counted_messages :])
        return self.tokens and self.tokens + added // _CHARS_PER_TOKEN

    def was_cut(self, request: ModelRequest, reply: ModelReply) -> bool:
        """Whether the server counted fewer tokens than the request must have had."""
        surplus = reply.input_tokens - _least_tokens(request)
        # Some templates show the tools only after a user's message.
        tools = sum(len(tool.model_dump_json()) for tool in request.tools) // 3
        if reply.input_tokens >= _LEAST_CUT_TOKENS and surplus < max(0, self._surplus - tools):
            return True
        self._surplus = max(self._surplus, surplus)
        return False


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


@dataclass
class ModelCaller:
    """Gets one conversation its next reply."""

    chain: ModelChain
    # Returns once the budget allows a call.
    permit: Callable[[], Awaitable[object]]
    record: AgentRecorder
    prefix: ModelRequest
    conversation: Conversation
    _gauge: ContextGauge = field(default_factory=ContextGauge)
    # The tokens that Ollama has room for, once it has said so.
    _ollama_room: int | None = None

    async def next_reply(self) -> ModelReply:
        if self._nearly_full():
            await self._compact()
        for _ in range(_SHRINK_ATTEMPTS - 1):
            only_the_task = [each.text for each in self.conversation.messages] == [self.conversation.task]
            try:
                reply = await self._ask()
                if only_the_task or not reply.context_full:
                    return reply
            except ReasoningRefused:
                self.conversation.forget_reasoning()
                continue
            except ContextOverflow:
                if only_the_task:
                    raise
            await self._compact()
        return await self._ask()

    async def _ask(self) -> ModelReply:
        request = self.prefix._replace(messages=self.conversation.messages)
        return await self._complete(request, self._gauge, shown=True)

    def _nearly_full(self) -> bool:
        tokens = self._gauge.estimate(self.conversation.messages)
        if self._ollama_room and tokens >= self._ollama_room * _OLLAMA_SHARE:
            what = f"the conversation was compacted to fit Ollama's context of {self._ollama_room} tokens"
            self.record.warn(f"{what} — {_MORE_CONTEXT}")
            return True
        window = context_window(self.chain.models[0]) if tokens else None
        return bool(window and tokens >= window * self.chain.inference.compaction.threshold)

    async def _complete(self, request: ModelRequest, gauge: ContextGauge, *, shown: bool) -> ModelReply:
        await self.permit()
        with self.record.listening(shown=shown):
            reply = await self.chain.complete(request, self.record)
        self.record.totals.input_tokens += reply.input_tokens
        self.record.totals.output_tokens += reply.output_tokens
        if is_ollama(reply.model):
            self._ollama_room = self._ollama_room or await self.chain.ollama_context(reply.model)
            if gauge.was_cut(request, reply):
                raise self._cut_by_ollama(reply.model, reply.input_tokens)
        gauge.count(request, reply)
        return reply

    def _cut_by_ollama(self, model: Model, tokens_read: int) -> ContextOverflow:
        """The reply answers a request that the model never saw whole, so nothing of it is kept."""
        self.record.output.clear()
        self.record.trace.write("context_truncated", model=model.model, input_tokens=tokens_read)
        what = f"Ollama cut a request to fit the context of {model.model}"
        self.record.warn(f"{what}, so its reply was dropped — {_MORE_CONTEXT}")
        return ContextOverflow("E-LLM-003", f"{what}: it read only {tokens_read} tokens", _MORE_CONTEXT)

    async def _compact(self) -> None:
        messages, tokens = self.conversation.messages, self._gauge.tokens
        effects = await self.record.fire(
            "compaction",
            messages=[{"role": message.role, "content": message.text} for message in messages],
            session_tokens=tokens,
            threshold=self.chain.inference.compaction.threshold,
            model=self.chain.models[0].model,
            system_prompt=self.prefix.system,
        )
        self.conversation.replace(effects.replace_context or [await self._digest(messages)])
        self.record.trace.write("compaction", tokens_before=tokens, messages_before=len(messages))
        self._gauge = ContextGauge()

    async def _digest(self, messages: Sequence[Message]) -> Message:
        """The task word for word, the model's notes on the work, and the last step."""
        record = "\n\n".join(map(as_text, messages)).removeprefix(f"user: {self.conversation.task}")
        size, notes = min(len(record) // 2, 2 * (self._ollama_room or len(record))), ""
        for _ in range(_SHRINK_ATTEMPTS):
            request = ModelRequest(_SUMMARIZE, [Message(role="user", text=clip(record, size))], ())
            try:
                reply = await self._complete(request, ContextGauge(), shown=False)
            except ContextOverflow:
                size //= 2
            else:
                notes = reply.message.text + "\n[these notes were cut short]" * (reply.ending != "end_turn")
                break
        text = (
            f"{self.conversation.task}\n\n[The conversation so far was compacted to fit. "
            f"Notes on it:]\n{clip(notes, max(size // 2, 1000))}"
            f"\n\n[It ended with:]\n{record[len(record) - min(size // 4, 8000) :]}"
        )
        return Message(role="user", text=text)
