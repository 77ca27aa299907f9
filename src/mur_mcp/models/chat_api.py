"""OpenAI-compatible chat completions: Ollama, llama.cpp, vLLM, Gemini, OpenRouter and others.

Each server bends the format in its own way, above all in tool calls and in the history that it accepts.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

from mur_mcp.config.models import Model
from mur_mcp.models.draft import CONTEXT_FULL, CallDraft, Draft, Json, StreamError, wire_id
from mur_mcp.models.messages import Ending, Message, ModelRequest
from mur_mcp.models.prices import Usage
from mur_mcp.models.providers import chat_field, is_family, is_openai, reply_bound

_DECODER = json.JSONDecoder()


@dataclass
class ChatCall(CallDraft):
    """A call with its arguments as they arrived, and what must go back with it."""

    index: object = None
    fragments: list[str] = field(default_factory=list)
    extra_content: Any = None

    @property
    def has_arguments(self) -> bool:
        """Whether they are whole. An empty object is also what some servers open a call with."""
        return _one_object(self.fragments) not in (None, "{}")


class CallAssembler:
    """Decides which call each fragment belongs to. An index or an id may be absent, repeated or changed."""

    def __init__(self) -> None:
        self._calls: list[ChatCall] = []
        self._by_index: dict[object, ChatCall] = {}
        self._latest: ChatCall | None = None

    def take(self, part: Json) -> int:
        """Returns how many characters the model produced for it."""
        function, index = part.get("function") or {}, part.get("index")
        # Mistral's word for no id is "null".
        given_id = "" if part.get("id") in (None, "null") else str(part["id"])
        name, arguments = function.get("name") or "", function.get("arguments")
        fragment = (arguments or "") if isinstance(arguments, str | None) else json.dumps(arguments)
        if not (given_id or name or fragment or part.get("extra_content")):
            return 0
        call = self._continued(index, given_id, name, fragment)
        if call is None:
            self._calls.append(call := ChatCall(index=index))
        call.id = call.id or given_id
        call.name = name if name.startswith(call.name) else call.name + name
        call.fragments += [fragment] if fragment else []
        call.extra_content = part.get("extra_content") or call.extra_content
        self._latest = self._by_index[index] = call
        return len(name) + len(fragment)

    def _continued(self, index: object, given_id: str, name: str, fragment: str) -> ChatCall | None:
        same_id = next((call for call in reversed(self._calls) if given_id and call.id == given_id), None)
        if index is not None and index not in self._by_index:
            if name or (given_id and not fragment):
                announced = same_id and same_id.name == name and not same_id.fragments
                return same_id if announced else None
            return same_id or (None if given_id or fragment.startswith("{") else self._latest)
        known = same_id or self._latest if index is None else self._by_index[index]
        if known is None or not name or not known.name:
            return known
        other_id = bool(given_id and known.id and given_id != known.id)
        if name != known.name:
            # A name can come in pieces too, before any arguments.
            return None if other_id or known.fragments else known
        starts_anew = fragment.lstrip().startswith("{") or (not fragment and (other_id or not given_id))
        whole = starts_anew and (_one_object(known.fragments) if other_id else known.has_arguments)
        return None if whole and (fragment or other_id or index is None) else known

    def finished(self) -> list[ChatCall]:
        """Without the copies that some servers add. Arguments that are no one object stay as they came."""
        calls: dict[object, ChatCall] = {}
        for call in self._calls:
            call.arguments = _one_object(call.fragments) or "".join(call.fragments)
            identity = call.id or (id(call) if call.index is None else call.index)
            calls.setdefault((identity, call.name, call.arguments), call)
        return list(calls.values())


def _one_object(fragments: list[str]) -> str | None:
    """The fragments joined, or the last where each repeats the one before and adds to it."""
    cumulative = all(later.startswith(earlier) for earlier, later in pairwise(fragments))
    for text in ("".join(fragments), *(fragments[-1:] if cumulative else ())):
        try:
            values = _values(text)
        except (ValueError, RecursionError):
            continue
        objects = {json.dumps(value): value for value in values if value not in (None, {})}
        if values and len(objects) <= 1 and all(isinstance(value, dict) for value in objects.values()):
            return next(iter(objects), "{}")
    return None


def _values(text: str) -> list[Any]:
    """JSON values that follow one another, each decoded twice if it was encoded twice."""
    values = []
    while text := text.lstrip():
        value, end = _DECODER.raw_decode(text)
        values.append(json.loads(value or "{}") if isinstance(value, str) else value)
        text = text[end:]
    return values


_MISTRAL = "(mi[sx]|minis|magis|code|dev)s?tral"
# Google's value for a call that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def chat_messages(model: Model, request: ModelRequest) -> list[Json]:
    mistral, prefix = is_family(model, _MISTRAL), request.prefix
    ids = "[A-Za-z0-9]{9}" if mistral else ".{1,40}" if is_openai(model) else "(?s).+"
    messages = [_message(model, message, prefix, ids) for message in request.messages]
    said = [message for message in messages if message["role"] == "assistant"]
    # A model that wants its reasoning back wants it on every turn, even one that had none.
    if model.provider == "deepseek" or any("reasoning_content" in message for message in said):
        for message in said:
            message.setdefault("reasoning_content", " ")
    if model.provider == "gemini":
        for message in said:
            for call in message.get("tool_calls", ())[:1]:
                call.setdefault("extra_content", _NO_SIGNATURE)
    if mistral or is_family(model, "gemma"):
        messages = _alternating(messages)
    return [{"role": "system", "content": request.system}, *messages]


def _message(model: Model, message: Message, prefix: str, ids: str) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": wire_id(message.tool_call_id, ids), "content": message.text}
    private = message.private_for(model) or {}
    said: Json = {"role": message.role, "content": message.text, **private.get("message", {})}
    if message.prefix != prefix and is_family(model, "claude|anthropic"):
        said.pop("reasoning_details", None)
    calls = [
        {"id": wire_id(call.id, ids), "type": "function", "function": call.as_function()}
        | private.get("calls", {}).get(call.id, {})
        for call in message.tool_calls
    ]
    return said | {"tool_calls": calls} if calls else said


def _alternating(messages: list[Json]) -> list[Json]:
    """For templates in which only the assistant's turn may come before the user's."""
    turns: list[Json] = []
    for message in messages:
        before = turns[-1]["role"] if turns and message["role"] == "user" else None
        if before == "user":
            turns[-1]["content"] += f"\n\n{message['content']}"
        else:
            turns += [{"role": "assistant", "content": "Noted."}, message] if before == "tool" else [message]
    return turns


class ChatDraft(Draft):
    """A request and its reply, as chat messages and deltas."""

    ENDINGS: ClassVar[dict[str, Ending]] = {
        **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end_turn"), "end_turn"),
        **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_call"),
        **dict.fromkeys(("length", "max_tokens", *CONTEXT_FULL), "max_tokens"),
        **dict.fromkeys(("content_filter", "refusal"), "refusal"),
    }

    def __init__(self, model: Model, on_text: Callable[[str], None]) -> None:
        super().__init__(model, on_text)
        self._reasoning: list[str] = []
        self._thinking: list[str] = []
        self._details: list[Json] = []
        self._assembler = CallAssembler()
        self._settled: list[ChatCall] = []

    def body(self, request: ModelRequest) -> Json:
        model = self.model
        body: Json = {"model": model.model, "messages": chat_messages(model, request), "stream": model.stream}
        # Mistral sends its usage unasked, and refuses fields that it does not know.
        if model.stream and model.provider != "mistral":
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool.as_function()} for tool in request.tools]
        if bound := reply_bound(model):
            body[chat_field(model)] = bound
        if model.provider == "openrouter" and is_family(model, "claude|anthropic"):
            body["cache_control"] = model.params.get("cache_control", {"type": "ephemeral"})
        return body

    def feed(self, event: Json) -> None:
        if event.get("error"):
            raise StreamError(json.dumps(event["error"]))
        for choice in (event.get("choices") or ())[:1]:
            # Some servers end a stream with the whole message once more.
            self._take(choice.get("delta") or (None if self.chars else choice.get("message")) or {})
            if choice.get("error"):
                raise StreamError(json.dumps(choice["error"]))
            # One that cut the reply stands, though a proxy may add `stop` after it.
            reason = choice.get("finish_reason")
            if reason and self.ENDINGS.get(self.finish_reason or "") not in ("max_tokens", "refusal"):
                self.finish_reason = reason.lower()
        if usage := event.get("usage"):
            self.usage = Usage.from_openai(usage, "prompt", "completion")
            if self.model.provider == "openrouter" and usage.get("cost") and not usage.get("is_byok"):
                self.usage.usd = max(0, float(usage["cost"]))

    def feed_whole(self, response: Json) -> None:
        for choice in response.get("choices") or ():
            for index, call in enumerate(choice["message"].get("tool_calls") or ()):
                call["index"] = index
        self.feed(response)

    def _take(self, delta: Json) -> None:
        self._take_content(delta.get("content"), self.add_text)
        if refusal := delta.get("refusal"):
            self.refused = True
            self.add_text(refusal)
        if reasoning := delta.get("reasoning_content"):
            self._reasoning.append(reasoning)
        details = delta.get("reasoning_details") or []
        for fragment in details:
            self._take_detail(fragment)
        self.chars += len(reasoning or delta.get("reasoning") or details)
        older = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for part in delta.get("tool_calls") or older:
            self.chars += self._assembler.take(part)

    def _take_content(self, content: Any, add: Callable[[str], None]) -> None:
        """Mistral and others send a list of parts, with the thinking among them."""
        if isinstance(content, str):
            add(content)
        elif isinstance(content, dict) and content.get("type") == "thinking":
            self._take_content(content.get("thinking"), self._add_thinking)
        elif isinstance(content, dict):
            self.refused |= bool(content.get("refusal"))
            self._take_content(content.get("text") or content.get("refusal"), add)
        else:
            for part in content or ():
                self._take_content(part, add)

    def _add_thinking(self, text: str) -> None:
        self._thinking.append(text)
        self.chars += len(text)

    def _take_detail(self, fragment: Json) -> None:
        """OpenRouter streams a block in pieces, and its signature covers the whole."""
        kind = (fragment.get("type"), fragment.get("index"))
        among = self._details[-1:] if kind[1] is None else reversed(self._details)
        block = next((each for each in among if (each.get("type"), each.get("index")) == kind), None)
        follows_signed = block and block.get("signature") and fragment.get("text")
        if block is None or follows_signed or kind[0] == "reasoning.encrypted":
            self._details.append(dict(fragment))
            return
        for key, value in fragment.items():
            if value and key in ("text", "summary"):
                block[key] = (block.get(key) or "") + value
            elif value:
                block[key] = value

    def settle_calls(self) -> None:
        self._settled = self._assembler.finished()
        self.calls = dict(enumerate(self._settled))

    def private(self) -> object:
        message: Json = {"reasoning_content": "".join(self._reasoning), "reasoning_details": self._details}
        if self._thinking and self.model.provider == "mistral":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": "".join(self._thinking)}]}
            message["content"] = [thought, *([{"type": "text", "text": self.text}] if self.text else [])]
        calls = {c.id: {"extra_content": c.extra_content} for c in self._settled if c.extra_content}
        kept = {"message": {name: value for name, value in message.items() if value}, "calls": calls}
        return kept if any(kept.values()) else None
