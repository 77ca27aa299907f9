"""An ACP agent's session updates, as our events."""

from dataclasses import dataclass, field
from typing import Any

from acp import schema

from mur_mcp.agent_clis import events
from mur_mcp.agent_clis.events import Emit, Ended, Verdict
from mur_mcp.models.prices import Usage

_VERDICTS: dict[str, Verdict] = {
    "end_turn": "done",
    "max_tokens": "max_tokens",
    "max_turn_requests": "max_turns",
    "refusal": "refusal",
}
# opencode asks again at once, and for ever, when its stream is cut.
_MOST_RESTARTS = 10


@dataclass
class ToolCall:
    """What an agent has said so far of one call."""

    kind: str = "other"
    title: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    asked: bool = False
    reported: bool = False
    finished: bool = False


class Updates:
    """Follows one prompt. `spent` is the cost that the agent had reported for the session before it."""

    def __init__(self, emit: Emit, spent: float) -> None:
        self._emit, self.spent = emit, spent
        self._calls: dict[str, ToolCall] = {}
        self._message: str | None = None
        # ACP does not mark replies, so one is taken to begin with whatever follows a finished call.
        self._between_replies = self._fresh = True
        self._restarts = 0
        self._charged = False
        # Whether the last thing that it did was to speak, or to make a call that succeeded.
        self._got_somewhere = False
        self.unasked_kinds: set[str] = set()

    @property
    def going_in_circles(self) -> bool:
        return self._restarts >= _MOST_RESTARTS

    def take(self, update: object) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._said(text, update.message_id, bool((update.field_meta or {}).get("reset")))
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)):
                if text.startswith("[Retry "):  # as Gemini CLI words it
                    self._emit(events.Retrying(text))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self.call(update)
            case schema.UsageUpdate(cost=schema.Cost(currency="USD", amount=total)) if total:
                # The protocol says that it runs through the session; some begin again in a new process.
                self._emit(events.Charged(total - self.spent if total >= self.spent else total))
                self.spent, self._charged = total, True

    def call(self, update: schema.ToolCall | schema.ToolCallUpdate, *, asking: bool = False) -> ToolCall:
        if update.tool_call_id not in self._calls:
            self._step()
            self._fresh, self._restarts = True, 0
        call = self._calls.setdefault(update.tool_call_id, ToolCall())
        call.kind, call.title = update.kind or call.kind, update.title or call.title
        call.asked |= asking
        if isinstance(update.raw_input, dict) and update.raw_input:
            call.arguments = update.raw_input
        # While it is pending, its arguments may be still to come.
        if not call.reported and (asking or update.status not in (None, "pending")):
            call.reported = True
            changes = [part.model_dump(mode="json") for part in update.content or () if part.type == "diff"]
            details = call.arguments or ({"changes": changes} if changes else {})
            self._emit(events.Called(call.kind, {"title": call.title, **details}))
        if update.status in ("completed", "failed") and not call.finished:
            call.finished = self._between_replies = True
            self._got_somewhere = update.status == "completed"
            self.unasked_kinds |= set() if call.asked else {call.kind}
        return call

    def ending(self, response: schema.PromptResponse) -> Ended:
        if counts := response.usage:
            read, written = counts.cached_read_tokens or 0, counts.cached_write_tokens or 0
            # Agents differ on whether input and output include cached and thinking tokens; the total does.
            output = counts.output_tokens + (counts.thought_tokens or 0)
            usage = Usage(max(counts.input_tokens, counts.total_tokens - output), output, read, written)
            self._emit(events.Used(_model_in(response.field_meta), usage, paid=self._charged))
        if response.stop_reason == "end_turn" and not self._got_somewhere:
            return Ended("no_answer")
        return Ended(_VERDICTS.get(response.stop_reason, "failed"), f"it ended as {response.stop_reason}")

    def _said(self, text: str, message: str | None, restarted: bool) -> None:
        if message != self._message and not self._fresh:
            self._restarts += 1
            restarted = True
        self._step()
        self._emit(events.Said(text, fresh=self._fresh or restarted))
        self._message, self._fresh, self._got_somewhere = message, False, True

    def _step(self) -> None:
        if self._between_replies:
            self._between_replies = False
            self._emit(events.Stepped())


def _model_in(meta: Any) -> str:
    """ACP has no field for it; Gemini CLI names it here."""
    match meta:
        case {"quota": {"model_usage": [*_, {"model": str(model)}]}}:
            return model
    return ""
