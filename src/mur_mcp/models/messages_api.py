"""Anthropic's Messages API."""

import json
from typing import ClassVar

from mur_mcp.models.draft import CallDraft, Draft, Json, StreamError, wire_id
from mur_mcp.models.messages import Ending, Message, ModelRequest
from mur_mcp.models.providers import default_bound, reply_bound

_VERSION = "2023-06-01"
_BLOCK_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


def _plain_id(call_id: str) -> str:
    return wire_id(call_id, "[A-Za-z0-9_-]+")


class MessagesDraft(Draft):
    """A request and its reply, as content blocks."""

    ENDINGS: ClassVar[dict[str, Ending]] = {
        "end_turn": "end_turn",
        "stop_sequence": "end_turn",
        "tool_use": "tool_call",
        "max_tokens": "max_tokens",
        "model_context_window_exceeded": "max_tokens",
        "refusal": "refusal",
        "pause_turn": "paused",
    }

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": _VERSION} | ({"x-api-key": key} if key else {})

    def body(self, request: ModelRequest) -> Json:
        turns: list[Json] = []
        prefix = request.prefix
        for message in request.messages:
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += self._content(message, prefix)
        body: Json = {
            "model": self.model.model,
            "system": request.system,
            "messages": [turn for turn in turns if turn["content"]],
            "max_tokens": reply_bound(self.model) or default_bound(self.model),
            "stream": self.model.stream,
            "cache_control": self.model.params.get("cache_control", {"type": "ephemeral"}),
        }
        # Without eager streaming, a long argument is buffered and looks like silence.
        tools = [tool.model_dump() | {"eager_input_streaming": True} for tool in request.tools]
        return body | ({"tools": tools} if tools else {})

    def _content(self, message: Message, prefix: str) -> list[Json]:
        if message.role == "tool":
            result = {"tool_use_id": _plain_id(message.tool_call_id), "is_error": message.is_error}
            return [{"type": "tool_result", "content": message.text, **result}]
        said = [{"type": "text", "text": message.text}] if message.text.strip() else []
        calls = [
            {"type": "tool_use", "id": _plain_id(call.id), "name": call.name, "input": call.arguments}
            for call in message.tool_calls
        ]
        signed = message.private_for(self.model) if message.prefix == prefix else None
        return list(signed or [*said, *calls])

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "error":
                raise StreamError(json.dumps(event.get("error")))
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                self._open(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "message_delta":
                self._count(event.get("usage"))
                self.finish_reason = event["delta"].get("stop_reason") or self.finish_reason
            case "message_stop":
                self.closed = True

    def feed_whole(self, response: Json) -> None:
        if response.get("error"):
            raise StreamError(json.dumps(response["error"]))
        for index, block in enumerate(response["content"]):
            self._open(index, block)
        self._count(response.get("usage"))
        self.finish_reason = response.get("stop_reason")

    def _open(self, index: object, block: Json) -> None:
        self.parts[index] = block
        if block["type"] == "text":
            self.add_text(block.get("text"))
        elif block["type"] == "tool_use":
            self.calls[index] = call = CallDraft(block.get("id") or "", block.get("name") or "")
            self.chars += len(call.name)
            self.add_arguments(call, json.dumps(block["input"]) if block.get("input") else "")

    def _extend(self, index: object, delta: Json) -> None:
        if delta["type"] == "input_json_delta" and index in self.calls:
            self.add_arguments(self.calls[index], delta["partial_json"])
        elif field := _BLOCK_FIELDS.get(delta["type"]):
            block = self.parts.setdefault(index, {"type": "text"})
            block[field] = (block.get(field) or "") + delta[field]
            if field == "text":
                self.add_text(delta[field])
            else:
                self.chars += len(delta[field])

    def _count(self, usage: Json | None) -> None:
        counts, total = {key: n for key, n in (usage or {}).items() if isinstance(n, int)}, self.usage
        # Anthropic leaves cached tokens out of input_tokens.
        uncached = counts.get("input_tokens", total.input - total.cache_read - total.cache_write)
        total.cache_read = counts.get("cache_read_input_tokens", total.cache_read)
        total.cache_write = counts.get("cache_creation_input_tokens", total.cache_write)
        total.input = uncached + total.cache_read + total.cache_write
        total.output = counts.get("output_tokens", total.output)

    def private(self) -> object:
        """Thinking goes back unchanged, in its place among the other blocks."""
        for index, call in self.calls.items():
            self.parts[index].update(id=_plain_id(call.id), input=json.loads(call.arguments.strip() or "{}"))
        blocks = [b for b in self.parts.values() if b["type"] != "text" or b.get("text", "").strip()]
        return blocks if any("thinking" in block["type"] for block in blocks) else None
