"""A reply while it arrives. Each wire format fills one in, and only this decides whether it is whole."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from pydantic_core import from_json

from mur_mcp.config.models import Model
from mur_mcp.errors import quoted
from mur_mcp.models.messages import Ending, Message, ModelRequest, ToolCall, author_of
from mur_mcp.models.prices import Usage

Json = dict[str, Any]

# A model that never stops is cut here, long after any real reply has ended.
MOST_CHARS = 16 << 20
_CHARS_PER_TOKEN = 4
# The finish reasons that say that the context ran out, not the bound on the reply.
CONTEXT_FULL = ("model_context_window_exceeded", "model_length")


class StreamError(Exception):
    """An error that came inside an HTTP 200."""


@dataclass
class CallDraft:
    """A tool call while it arrives."""

    id: str = ""
    name: str = ""
    arguments: str = ""


def _well_formed(text: str) -> str:
    """Joins the halves of a character that two chunks split, and replaces strays."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass
class Draft:
    """One request in a wire format, and its reply so far."""

    ENDINGS: ClassVar[dict[str, Ending]]

    model: Model
    on_text: Callable[[str], None]
    pieces: list[str] = field(default_factory=list)
    calls: dict[object, CallDraft] = field(default_factory=dict)
    # The format's own blocks or items, by index, which may have to go back with the next request.
    parts: dict[object, Json] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    finish_reason: str | None = None
    # Set by a reply that declines the task, though it ends as any other does.
    refused: bool = False
    # Set when nothing more will come, usage included.
    closed: bool = False
    # How much the model has produced, reasoning included. It grows only on real progress.
    chars: int = 0
    _shown: int = 0
    _half_character: str = ""

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def body(self, request: ModelRequest) -> Json:
        raise NotImplementedError

    def feed(self, event: Json) -> None:
        """Takes one event of a stream."""

    def feed_whole(self, response: Json) -> None:
        """Takes an unstreamed response."""

    def private(self) -> object:
        """What must go back with this message on the next request."""

    def add_text(self, delta: str | None) -> None:
        if delta:
            self.chars += len(delta)
            if self._half_character or not delta.isascii():
                delta = self._half_character + delta
                self._half_character = delta[-1] if "\ud800" <= delta[-1] <= "\udbff" else ""
                delta = _well_formed(delta.removesuffix(self._half_character))
            self.pieces.append(delta)

    def show(self) -> None:
        """Passes on the text that is new: once for all the events that arrived together."""
        if len(self.pieces) > self._shown:
            new, self._shown = "".join(self.pieces[self._shown :]), len(self.pieces)
            self.on_text(new)

    def add_arguments(self, call: CallDraft, delta: str | None) -> None:
        call.arguments += delta or ""
        self.chars += len(delta or "")

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def billed(self, request_bytes: int) -> Usage:
        """A cut stream loses its usage, and some servers send none; then it is estimated."""
        usage, estimate = self.usage, -(-self.chars // _CHARS_PER_TOKEN)
        output = usage.output if self.finish_reason and usage.output else max(usage.output, estimate)
        return replace(usage, input=usage.input or request_bytes // _CHARS_PER_TOKEN, output=output)

    def settle_calls(self) -> None:
        """A format's chance to put `calls` in order, once the reply has ended properly."""

    def conclude(self, request: ModelRequest) -> tuple[Message, Ending, str]:
        """Tool calls survive only a reply that ended properly, and only as strict JSON."""
        words = Message(role="assistant", text=self.text)
        ending = self.ENDINGS.get(self.finish_reason or "", "interrupted")
        if self.refused and ending != "interrupted":
            return words, "refusal", ""
        if ending not in ("end_turn", "tool_call", "paused"):
            return words, ending, f"finish reason {quoted(self.finish_reason)}" if self.finish_reason else ""
        self.settle_calls()
        taken = {call.id for message in request.messages for call in message.tool_calls}
        try:
            calls = tuple(_finished(call, taken) for call in self.calls.values())
        except ValueError as error:
            return words, "bad_call", str(error)
        if ending == "tool_call" and not calls:
            return words, "bad_call", "no call arrived"
        fields: Json = {"tool_calls": calls}
        if private := self.private():
            fields |= {"private": json.dumps(private), "author": author_of(self.model)}
            fields["prefix"] = request.prefix
        return words.model_copy(update=fields), "tool_call" if calls else ending, ""


def _finished(call: CallDraft, taken: set[str]) -> ToolCall:
    """Gives the call an id that is not `taken`: some servers send none, or the same one every time."""
    try:
        arguments = from_json(_well_formed(call.arguments).strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"the arguments for {quoted(call.name)} are not valid JSON: {error}") from None
    if not isinstance(arguments, dict) or not call.name:
        raise ValueError(f"the call to {quoted(call.name)} needs a name, and a JSON object as its arguments")
    call.id = _well_formed(call.id)
    if not call.id or call.id in taken:
        call.id = os.urandom(5).hex()[:9]
    taken.add(call.id)
    return ToolCall(id=call.id, name=_well_formed(call.name), arguments=arguments)


def wire_id(call_id: str, accepted: str) -> str:
    """After a fallback, the conversation holds ids that another provider made. All take nine hex digits."""
    return call_id if re.fullmatch(accepted, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
