"""OpenAI's Responses API, used without server-side state."""

import json
from typing import ClassVar

from mur_mcp.models.draft import CallDraft, Draft, Json, StreamError, wire_id
from mur_mcp.models.messages import Ending, Message, ModelRequest
from mur_mcp.models.prices import Usage
from mur_mcp.models.providers import reply_bound

_CALL_ID = ".{1,64}"


class ResponsesDraft(Draft):
    """A request and its reply, as items."""

    ENDINGS: ClassVar[dict[str, Ending]] = {
        "completed": "end_turn",
        "max_output_tokens": "max_tokens",
        "max_tokens": "max_tokens",
        "content_filter": "refusal",
    }

    def body(self, request: ModelRequest) -> Json:
        body: Json = {
            "model": self.model.model,
            "instructions": request.system,
            "input": [item for message in request.messages for item in self._input(message)],
            "stream": self.model.stream,
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if request.tools:
            body["tools"] = [{"type": "function", **t.as_function(), "strict": False} for t in request.tools]
        bound = reply_bound(self.model)
        return body | ({"max_output_tokens": bound} if bound else {})

    def _input(self, message: Message) -> list[Json]:
        if message.role == "tool":
            call_id = wire_id(message.tool_call_id, _CALL_ID)
            return [{"type": "function_call_output", "call_id": call_id, "output": message.text}]
        calls = [
            {"type": "function_call", "call_id": wire_id(call.id, _CALL_ID), **call.as_function()}
            for call in message.tool_calls
        ]
        said = [{"role": message.role, "content": message.text}] if message.text else []
        return list(message.private_for(self.model) or [*said, *calls])

    def feed(self, event: Json) -> None:
        kind, index = event.get("type", ""), event.get("output_index", 0)
        if kind in ("error", "response.failed"):
            raise StreamError(json.dumps((event.get("response") or {}).get("error") or event))
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.refused |= kind == "response.refusal.delta"
            self.add_text(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            self.add_arguments(self.calls.setdefault(index, CallDraft()), event["delta"])
        elif kind.endswith(".delta"):
            self.chars += len(event.get("delta") or "")
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._take(index, event["item"])
        elif kind in ("response.completed", "response.incomplete"):
            self.feed_whole({"status": kind.removeprefix("response."), **event["response"]})

    def _take(self, index: object, item: Json) -> None:
        self.parts[index] = item
        if item.get("type") == "function_call":
            call = self.calls.setdefault(index, CallDraft())
            call.id, call.name = item.get("call_id") or "", item.get("name") or ""
            call.arguments = item.get("arguments") or call.arguments
        self.chars += item.get("type") != "message"

    def feed_whole(self, response: Json) -> None:
        if response.get("error"):
            raise StreamError(json.dumps(response["error"]))
        streamed = bool(self.pieces)
        if output := response.get("output"):
            self.calls.clear()
            self.parts.clear()
        for index, item in enumerate(output or ()):
            self._take(index, item)
            for part in item.get("content") or () if item.get("type") == "message" else ():
                self.refused |= bool(part.get("refusal"))
                self.add_text(None if streamed else part.get("text") or part.get("refusal"))
        self.usage = Usage.from_openai(response.get("usage") or {}, "input", "output")
        incomplete = response.get("incomplete_details") or {}
        self.finish_reason = incomplete.get("reason") or response.get("status")
        self.closed = True

    def private(self) -> object:
        """A reasoning item is accepted back only with the items that followed it."""
        for index in self.calls.keys() & self.parts.keys():
            self.parts[index]["call_id"] = wire_id(self.calls[index].id, _CALL_ID)
        items = list(self.parts.values())
        return items if any(item.get("encrypted_content") for item in items) else None
