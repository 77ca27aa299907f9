"""What an agent says, does and costs, on the job's record, with its MCP servers' secrets masked."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

import anyio

from mur_mcp.config.manifest import Tracing
from mur_mcp.config.models import Model
from mur_mcp.job.seam import Event, Iterated, Noted, Spent, Warned
from mur_mcp.job.session import HookEffects, Totals
from mur_mcp.models.messages import Message, ModelReply, ToolCall
from mur_mcp.records.folder import Trace
from mur_mcp.records.logs import OutputLog

_SHOWN_AS = "[secret]"
# Masking anything shorter would garble ordinary text.
_SHORTEST = 4


class Mask:
    """Replaces each secret that it has been told of, also where JSON or a URL escapes it."""

    def __init__(self) -> None:
        self.forms: list[str] = []

    def add(self, secret: str) -> None:
        if len(secret) >= _SHORTEST:
            forms = {*self.forms, secret, json.dumps(secret)[1:-1], quote(secret, safe="")}
            self.forms = sorted(forms, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self.forms:
            text = text.replace(form, _SHOWN_AS)
        return text


class MaskedLog(OutputLog):
    """Holds back an end that may be the start of a secret, until the next write shows whether it is."""

    def __init__(self, path: Path, mask: Mask) -> None:
        super().__init__(path)
        self._mask, self._held = mask, ""

    def __exit__(self, *failure: object) -> None:
        try:
            self.flush()
        finally:
            super().__exit__(*failure)

    def write(self, data: bytes) -> None:
        if not self._mask.forms:
            super().write(data)
            return
        # Secrets are ASCII, and Latin-1 carries every other byte through unchanged.
        text = self._mask(self._held + data.decode("latin-1"))
        begun = (n for form in self._mask.forms for n in range(1, len(form)) if text.endswith(form[:n]))
        cut = len(text) - max(begun, default=0)
        self._held = text[cut:]
        super().write(text[:cut].encode("latin-1"))

    def flush(self) -> None:
        held, self._held = self._held, ""
        super().write(held.encode("latin-1"))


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
    _said: list[str] = field(default_factory=list)
    _last_failure: str = ""

    def warn(self, what: str) -> None:
        self.emit(Warned(what))

    @contextmanager
    def listening(self, *, shown: bool) -> Iterator[None]:
        """Lasts for one reply, which replaces the job's output if it is `shown`."""
        self._shown, self._said, self._last_failure = shown, [], ""
        try:
            yield
        except anyio.get_cancelled_exc_class():
            # A deadline's card alone would not show that the time went on a provider's failures.
            if self._last_failure and not self._said:
                self.emit(Noted(note=f"it ended while retrying the model: {self._last_failure[:200]}"))
            raise

    def text(self, delta: str) -> None:
        if self._shown:
            if not self._said:
                self.output.clear()
            self.output.write_text(delta)
        self._said.append(delta)

    def spent(self, usd: float) -> None:
        if usd:
            self.emit(Spent(usd))

    def retrying(self, model: Model, why: str) -> None:
        self._last_failure = why
        self.trace.write("inference_retry", model=model.model, reason=why)

    def waiting(self, what: str) -> None:
        self.emit(Noted(activity=what))

    def settled(self, reply: ModelReply) -> ModelReply:
        """Makes the output the reply's text, which a driver's chunks may not be, and masks both.

        The model is never shown a secret, but may have had one from its task.
        """
        if (text := self.mask(reply.message.text)) != "".join(self._said):
            self.output.clear()
            self.output.write_text(text)
        if text == reply.message.text:
            return reply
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

    async def called(self, call: ToolCall, result: Message, duration_ms: int) -> None:
        text, failed = result.text, result.is_error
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
        given = None if capture == "none" else shown
        self.trace.write("tool_call", **facts, input=given, output=output, exit_code=result.exit_code)
        await self.fire("tool-call", **facts)
