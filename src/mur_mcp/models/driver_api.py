"""Murmur's own format, in which a driver component is asked and answers."""

import json
from typing import ClassVar

from mur_mcp.models.draft import CONTEXT_FULL, CallDraft, Draft, Json, StreamError
from mur_mcp.models.messages import Ending, Message, ModelRequest
from mur_mcp.models.prices import Usage
from mur_mcp.models.providers import BOUND_FIELDS, reply_bound

# The format insists on a bound. This is Murmur's default.
_DEFAULT_BOUND = 8192


class DriverDraft(Draft):
    """A request and its reply, as content blocks. Text arrives in chunks, and then the whole reply."""

    # A driver has words for the first three only. The others are seen on its connection.
    ENDINGS: ClassVar[dict[str, Ending]] = {
        "end_turn": "end_turn",
        "tool_call": "tool_call",
        **dict.fromkeys(("max_tokens", *CONTEXT_FULL), "max_tokens"),
        "refusal": "refusal",
    }

    def body(self, request: ModelRequest) -> Json:
        prefix = request.prefix
        return {
            "model": self.model.model,
            "max_tokens": reply_bound(self.model) or _DEFAULT_BOUND,
            "system": request.system,
            "tools": [tool.as_function() for tool in request.tools],
            "params": {name: value for name, value in self.model.params.items() if name not in BOUND_FIELDS},
            "messages": [self._message(message, prefix) for message in request.messages],
        }

    def _message(self, message: Message, prefix: str) -> Json:
        said = [{"type": "text", "text": message.text}] if message.text else []
        calls = [
            {"type": "tool_call", "id": call.id, "name": call.name, "input": call.arguments}
            for call in message.tool_calls
        ]
        thought = (message.private_for(self.model) if message.prefix == prefix else None) or []
        result = {"tool_call_id": message.tool_call_id, "is_error": message.is_error}
        turn = {"role": message.role, "content": [*thought, *said, *calls]}
        return turn | result if message.role == "tool" else turn

    def feed(self, event: Json) -> None:
        self.add_text(event["text"])
        self.show()

    def feed_whole(self, response: Json) -> None:
        if response["stop_reason"] == "error":
            raise StreamError(str(response.get("error") or response.get("content")))
        self.parts = dict(enumerate(response["content"]))
        streamed, self.pieces = self.pieces, []
        for index, block in self.parts.items():
            if block["type"] == "text":
                self.add_text(block["text"])
            elif block["type"] == "tool_call":
                arguments = json.dumps(block.get("input", {}))
                self.calls[index] = CallDraft(str(block.get("id") or ""), str(block["name"]), arguments)
        # The chunks were the same text, and have been shown and counted.
        self._shown, self.chars = len(self.pieces) if streamed else 0, len(self.text)
        self.pieces = self.pieces or streamed
        counts = response.get("usage") or {}
        fresh, output, read, written = (
            max(0, int(counts.get(f"{kind}_tokens") or 0))
            for kind in ("input", "output", "cached", "cache_write")
        )
        self.usage = Usage(fresh + read + written, output, read, written)
        self.finish_reason = str(response["stop_reason"])

    def private(self) -> object:
        """Blocks of other kinds, such as thinking, go back as they came."""
        return [block for block in self.parts.values() if block["type"] not in ("text", "tool_call")]
