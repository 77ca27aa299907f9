"""What an agent says, does and costs, on the job's record."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import anyio

from mur_mcp.config.manifest import Tracing
from mur_mcp.config.models import Model
from mur_mcp.job.agent.masking import Mask
from mur_mcp.job.seam import Event, Iterated, Noted, Spent, Warned
from mur_mcp.job.session import HookEffects, Totals
from mur_mcp.models.messages import ModelReply, ToolCall
from mur_mcp.records.folder import Trace
from mur_mcp.records.logs import OutputLog

_TRACED_CHARS = 4096


@dataclass
class AgentRecorder:
    """Writes to the job's output, its trace, its run and its hooks. It is also the model's ReplyListener."""

    output: OutputLog
    trace: Trace
    tracing: Tracing
    totals: Totals
    emit: Callable[[Event], None]
    fire: Callable[..., Awaitable[HookEffects]]
    mask: Mask
    _shown: bool = True
    _spoke: bool = False
    _last_failure: str = ""

    def warn(self, what: str) -> None:
        self.emit(Warned(what))

    @contextmanager
    def listening(self, *, shown: bool) -> Iterator[None]:
        """Lasts for one reply, which replaces the job's output if it is `shown`."""
        self._shown, self._spoke, self._last_failure = shown, False, ""
        try:
            yield
        except anyio.get_cancelled_exc_class():
            # A deadline's card alone would not show that the time went on a provider's failures.
            if self._last_failure and not self._spoke:
                self.emit(Noted(note=f"it ended while retrying the model: {self._last_failure[:200]}"))
            raise

    def text(self, delta: str) -> None:
        if self._shown:
            if not self._spoke:
                self.output.clear()
            self.output.write_text(delta)
        self._spoke = True

    def spent(self, usd: float) -> None:
        if usd:
            self.emit(Spent(usd))

    def retrying(self, model: Model, why: str) -> None:
        self._last_failure = why
        self.trace.write("inference_retry", model=model.model, reason=why)

    def waiting(self, what: str) -> None:
        self.emit(Noted(activity=what))

    def masked(self, reply: ModelReply) -> ModelReply:
        """The model is never shown a secret, but may have had one from its task."""
        if (text := self.mask(reply.message.text)) == reply.message.text:
            return reply
        self.output.clear()
        self.output.write_text(text)
        return replace(reply, message=reply.message.model_copy(update={"text": text, "private": ""}))

    async def replied(self, reply: ModelReply) -> None:
        text, calls = reply.message.text, reply.message.tool_calls
        facts = {
            "turn": self.totals.turns,
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "decision": reply.ending if reply.ending in ("tool_call", "end_turn") else "text",
            "tool_name": calls[0].name if calls else None,
        }
        self.totals.turns += 1
        self.emit(Iterated(self.totals.turns))
        detail = reply.detail or None
        self.trace.write("inference", **facts, model=reply.model.model, ending=reply.ending, detail=detail)
        # An earlier reply's text stays on show while tools run, but must not read as this one's.
        if not (text or calls):
            self.output.clear()
        await self.fire("inference", **facts, output=text)

    async def called(self, call: ToolCall, text: str, failed: bool, duration_ms: int) -> None:
        arguments, capture = json.dumps(call.arguments), self.tracing.capture
        self.totals.tool_calls += 1
        facts = {
            "turn": self.totals.turns - 1,
            "tool_name": call.name,
            "input_bytes": len(arguments),
            "output_bytes": len(text.encode(errors="replace")),
            "duration_ms": duration_ms,
            "status": "error" if failed else "ok",
        }
        clipped = self.mask(arguments)[:_TRACED_CHARS]
        shown = call.arguments if clipped == arguments else clipped
        output = text if self.tracing.include_tool_output or capture == "content" else None
        self.trace.write("tool_call", **facts, input=None if capture == "none" else shown, output=output)
        await self.fire("tool-call", **facts)
