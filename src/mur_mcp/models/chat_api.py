"""OpenAI-compatible chat completions: Ollama, llama.cpp, vLLM, Gemini, OpenRouter and others."""

import json
from collections.abc import Callable
from typing import Any, ClassVar

from mur_mcp.config.models import Model
from mur_mcp.models.chat_calls import CallAssembler, ChatCall
from mur_mcp.models.chat_history import chat_messages
from mur_mcp.models.draft import Draft, Json, StreamError, bearer
from mur_mcp.models.messages import Ending, Request
from mur_mcp.models.prices import Usage
from mur_mcp.models.providers import is_family
from mur_mcp.models.reply_bound import chat_field, reply_bound


class ChatDraft(Draft):
    """A request and its reply, as chat messages and deltas."""

    ENDINGS: ClassVar[dict[str, Ending]] = {
        "stop": "end_turn",
        "stop_sequence": "end_turn",
        "eos": "end_turn",
        "eos_token": "end_turn",
        "end_turn": "end_turn",
        "tool_calls": "tool_call",
        "tool_call": "tool_call",
        "tool_use": "tool_call",
        "function_call": "tool_call",
        "length": "max_tokens",
        "max_tokens": "max_tokens",
        "model_length": "max_tokens",
        "model_context_window_exceeded": "max_tokens",
        "content_filter": "refusal",
        "refusal": "refusal",
    }

    def __init__(self, model: Model, on_text: Callable[[str], None]) -> None:
        super().__init__(model, on_text)
        self._reasoning: list[str] = []
        self._thinking: list[str] = []
        self._details: list[Json] = []
        self._assembler = CallAssembler()
        self._settled: list[ChatCall] = []

    def headers(self, key: str | None) -> dict[str, str]:
        return bearer(key)

    def body(self, request: Request) -> Json:
        model = self.model
        body: Json = {"model": model.model, "messages": chat_messages(model, request), "stream": model.stream}
        # Mistral sends its usage unasked, and refuses fields that it does not know.
        if model.stream and model.provider != "mistral":
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            functions = (
                {"name": t.name, "description": t.description, "parameters": t.input_schema}
                for t in request.tools
            )
            body["tools"] = [{"type": "function", "function": function} for function in functions]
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
        if len(delta) == 1 and "content" in delta:
            return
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
        kept = {
            "message": {name: value for name, value in message.items() if value},
            "calls": {
                call.id: {"extra_content": call.extra_content} for call in self._settled if call.extra_content
            },
        }
        return kept if any(kept.values()) else None
