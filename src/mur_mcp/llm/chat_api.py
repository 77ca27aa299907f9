"""OpenAI-compatible chat completions: Ollama, llama.cpp, vLLM, Gemini, OpenRouter and others."""

import json
from collections.abc import Callable
from typing import Any, ClassVar

from mur_mcp.config.models import Model
from mur_mcp.llm.draft import CallDraft, Draft, Json, StreamError, bearer
from mur_mcp.llm.messages import Ending, Message, Request
from mur_mcp.llm.prices import Usage
from mur_mcp.llm.providers import at_providers_host


class ChatDraft(Draft):
    ENDINGS: ClassVar[dict[str, Ending]] = {
        "stop": "end_turn",
        "eos": "end_turn",
        "end_turn": "end_turn",
        "tool_calls": "tool_call",
        "function_call": "tool_call",
        "length": "max_tokens",
        "model_length": "max_tokens",
        "content_filter": "refusal",
    }

    def __init__(self, model: Model, on_text: Callable[[str], None]) -> None:
        super().__init__(model, on_text)
        self._reasoning: list[str] = []
        self._details: list[Any] = []
        self._extras: dict[object, Any] = {}
        self._latest: object = None
        self._by_index: dict[int, object] = {}

    def headers(self, key: str | None) -> dict[str, str]:
        return bearer(key)

    def body(self, request: Request) -> Json:
        model = self.model
        messages = [{"role": "system", "content": request.system}, *map(self._message, request.messages)]
        body: Json = {"model": model.model, "messages": messages, "stream": model.stream}
        if model.stream:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            functions = (
                {"name": t.name, "description": t.description, "parameters": t.input_schema}
                for t in request.tools
            )
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        if model.max_tokens:
            # OpenAI's reasoning models refuse the old name, and Mistral the new one.
            new = model.provider == "openai" and (
                at_providers_host(model) or model.model.startswith(("gpt-5", "o1", "o3", "o4"))
            )
            body[model.max_tokens_field or ("max_completion_tokens" if new else "max_tokens")] = (
                model.max_tokens
            )
        return body

    def _message(self, message: Message) -> Json:
        if message.role == "tool":
            return {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}
        private = message.private_for(self.model) or {}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            | private.get("calls", {}).get(call.id, {})
            for call in message.tool_calls
        ]
        said = {"role": message.role, "content": message.text}
        return said | {"tool_calls": calls} | dict(private.get("message", {})) if calls else said

    def feed(self, event: Json) -> None:
        if event.get("error"):
            raise StreamError(json.dumps(event["error"]))
        for choice in (event.get("choices") or ())[:1]:
            self._take(choice.get("delta") or choice.get("message") or {})
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = Usage(
                int(usage.get("prompt_tokens") or 0),
                int(usage.get("completion_tokens") or 0),
                int(cached or 0),
            )

    def feed_whole(self, response: Json) -> None:
        for choice in response.get("choices") or ():
            for index, call in enumerate(choice["message"].get("tool_calls") or ()):
                call["index"] = index
        self.feed(response)

    def _take(self, delta: Json) -> None:
        self.add_text(delta.get("content") or delta.get("refusal"))
        if reasoning := delta.get("reasoning_content"):
            self._reasoning.append(reasoning)
        details = delta.get("reasoning_details") or []
        self._details += details
        self.chars += len(reasoning or delta.get("reasoning") or details)
        for part in delta.get("tool_calls") or ():
            function, call = part.get("function") or {}, self._call_for(part)
            call.id, call.name = call.id or part.get("id") or "", call.name or function.get("name") or ""
            arguments = function.get("arguments")
            self.chars += len(function.get("name") or "")
            self.add_arguments(call, json.dumps(arguments) if isinstance(arguments, dict) else arguments)
            if extra := part.get("extra_content"):
                self._extras[self._latest] = extra

    def _call_for(self, part: Json) -> CallDraft:
        """By index, else by id, else the last call. Gemini omits the index; some servers repeat it."""
        index, given_id = part.get("index"), part.get("id")
        by_id = next((key for key, call in self.calls.items() if given_id and call.id == given_id), None)
        key = self._by_index.get(index) if index is not None else by_id if given_id else self._latest
        known = self.calls.get(key)
        names_another = index is None and not given_id and (part.get("function") or {}).get("name")
        if not known or (given_id and known.id not in ("", given_id)) or (names_another and known.name):
            self.calls[key := len(self.calls)] = CallDraft()
        if index is not None:
            self._by_index[index] = key
        self._latest = key
        return self.calls[key]

    def private(self) -> object:
        message = {"reasoning_content": "".join(self._reasoning), "reasoning_details": self._details}
        kept = {
            "message": {name: value for name, value in message.items() if value},
            "calls": {self.calls[key].id: {"extra_content": extra} for key, extra in self._extras.items()},
        }
        return kept if self.calls and any(kept.values()) else None
