"""`transport: acp`: one prompt to an Agent Client Protocol agent, whose requests meet our tool policy."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import anyio
from acp import PROTOCOL_VERSION, Client, RequestError, connect_to_agent, schema
from anyio.streams.memory import MemoryObjectSendStream
from pydantic import ValidationError

from mur_mcp.agent_clis.base import CliLaunch, Setup, governing_tool
from mur_mcp.agent_clis.reports import CliEnding, Json, JsonLines, Reporter, Verdict
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.job.agent_cli.progress import Progress
from mur_mcp.models.prices import Usage
from mur_mcp.process.process import Exit, Process
from mur_mcp.records.logs import OutputLog
from mur_mcp.version import __version__

_AUTH_REQUIRED = -32000
_GREETING_SECS = 120
# Short, since a server that is leaving has 400 ms in all.
_CANCEL_SECS = 0.2
_EXIT_SECS = 3
_VERDICTS: dict[str, Verdict] = {
    "end_turn": "done",
    "max_tokens": "max_tokens",
    "max_turn_requests": "max_turns",
    "refusal": "refusal",
}
# opencode asks again at once, and for ever, when its stream is cut.
_MOST_RESTARTS = 10


@dataclass
class AcpCall:
    """What an agent has said so far of one call."""

    kind: str = "other"
    title: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    asked: bool = False
    reported: bool = False
    finished: bool = False


class Updates:
    """Follows one prompt. `spent` is the cost that the agent had reported for the session before it."""

    def __init__(self, report: Reporter, spent: float) -> None:
        self._report, self.spent = report, spent
        self._calls: dict[str, AcpCall] = {}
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
                    self._report.retrying(text)
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self.call(update)
            case schema.UsageUpdate(cost=schema.Cost(currency="USD", amount=total)) if total:
                # The protocol says that it runs through the session; some begin again in a new process.
                self._report.charged(total - self.spent if total >= self.spent else total)
                self.spent, self._charged = total, True

    def call(self, update: schema.ToolCall | schema.ToolCallUpdate, *, asking: bool = False) -> AcpCall:
        if update.tool_call_id not in self._calls:
            self._step()
            self._fresh, self._restarts = True, 0
        call = self._calls.setdefault(update.tool_call_id, AcpCall())
        call.kind, call.title = update.kind or call.kind, update.title or call.title
        call.asked |= asking
        if isinstance(update.raw_input, dict) and update.raw_input:
            call.arguments = update.raw_input
        if changes := [part for part in update.content or () if part.type == "diff"]:
            shown = [part.model_dump(include={"path", "old_text", "new_text"}) for part in changes]
            call.arguments = call.arguments or (shown[0] if len(shown) == 1 else {"changes": shown})
        # While it is pending, its arguments may be still to come.
        if not call.reported and (asking or update.status not in (None, "pending")):
            call.reported = True
            self._report.called(call.kind, {"title": call.title, **call.arguments})
        if update.status in ("completed", "failed") and not call.finished:
            call.finished = self._between_replies = True
            self._got_somewhere = update.status == "completed"
            self.unasked_kinds |= set() if call.asked else {call.kind}
        return call

    def ending(self, response: schema.PromptResponse, usage: object) -> CliEnding:
        """`usage` is that field of the response as it was sent, since the protocol has not settled it."""
        if isinstance(usage, dict):
            counts = Counter({name: count for name, count in usage.items() if isinstance(count, int)})
            # Agents differ on whether input and output include cached and thinking tokens; the total does.
            output = counts["outputTokens"] + counts["thoughtTokens"]
            tokens_in = max(counts["inputTokens"], counts["totalTokens"] - output)
            used = Usage(tokens_in, output, counts["cachedReadTokens"], counts["cachedWriteTokens"])
            self._report.used(_model_in(response.field_meta), used, paid=self._charged)
        if response.stop_reason == "end_turn" and not self._got_somewhere:
            return CliEnding("no_answer")
        return CliEnding(_VERDICTS.get(response.stop_reason, "failed"), f"it ended as {response.stop_reason}")

    def _said(self, text: str, message: str | None, restarted: bool) -> None:
        if message != self._message and not self._fresh:
            self._restarts += 1
            restarted = True
        self._step()
        self._report.said(text, fresh=self._fresh or restarted)
        self._message, self._fresh, self._got_somewhere = message, False, True

    def _step(self) -> None:
        if self._between_replies:
            self._between_replies = False
            self._report.stepped()


def _model_in(meta: Any) -> str:
    """ACP has no field for it; Gemini CLI names it here."""
    match meta:
        case {"quota": {"model_usage": [*_, {"model": str(model)}]}}:
            return model
    return ""


class _Pipes:
    """The ACP library's transport, over a sandboxed process."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self._arrive, self._arrived = anyio.create_memory_object_stream[Json](math.inf)
        self.status: Exit | None = None
        # The last result as it was sent. The library drops the fields that the protocol has not settled.
        self.result: Json = {}

    async def pump(self, errors: OutputLog) -> None:
        with self._arrive:
            self.status = await self.process.pump(JsonLines(self._keep).feed, errors.write)

    def _keep(self, message: Json) -> None:
        with suppress(anyio.BrokenResourceError):
            self._arrive.send_nowait(message)
        self.result = {**message.get("result", self.result)}

    async def send(self, message: Json) -> None:
        await self.process.send(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Json | None:
        return await anext(self._arrived, None)

    async def close(self) -> None:
        self._arrived.close()


class AcpClient:
    """Our side of the protocol, with one agent's process."""

    def __init__(self, process: Process, launch: CliLaunch, setup: Setup, progress: Progress) -> None:
        self._launch, self._setup, self._progress = launch, setup, progress
        self._name, self._approvals, self._pipes = launch.model.command, progress.approvals, _Pipes(process)
        self._agent = connect_to_agent(cast(Client, self), self._pipes)
        self._spent_file = progress.output.path.with_name("cli-session-cost")
        self._id: str | None = None
        # None until the prompt is sent: an agent that reopens a session replays it first.
        self._updates: Updates | None = None
        self._prompting = anyio.CancelScope()
        self._over = anyio.Event()
        self._ended: CliEnding | None = None

    async def run(self, cwd: str, errors: OutputLog) -> tuple[CliEnding | None, Exit | None]:
        # The agent is told to cancel before it is stopped, so that its session is left whole.
        talking = anyio.CancelScope(shield=True)

        async def talk() -> None:
            with talking:
                async with anyio.create_task_group() as self._tasks:
                    self._tasks.start_soon(self._pipes.pump, errors)
                    await self._converse(cwd)
                    self._pipes.process.close_input()
                    talking.deadline = anyio.current_time() + _EXIT_SECS

        async with anyio.create_task_group() as outer:
            outer.start_soon(talk)
            try:
                await self._over.wait()
            except anyio.get_cancelled_exc_class():
                with anyio.move_on_after(_CANCEL_SECS, shield=True), suppress(ConnectionError):
                    if self._id and self._updates:
                        await self._agent.cancel(self._id)
                        await self._over.wait()
                talking.cancel()
                raise
        return self._ended, self._pipes.status

    async def _converse(self, cwd: str) -> None:
        try:
            self._ended = await self._open(cwd) or await self._prompt()
        except RequestError as error:
            unauthorized = error.code in (_AUTH_REQUIRED, 401) or re.search(r"\b401\b", str(error))
            details = f" {json.dumps(error.data)}" if error.data else ""
            self._ended = CliEnding("no_login" if unauthorized else "failed", f"{error}{details}"[:1000])
        except ValidationError as error:
            self._ended = CliEnding("failed", f"its answer is not ACP: {quoted(error.errors()[0]['msg'])}")
        except ConnectionError:
            pass  # it has exited, and is judged by that
        finally:
            self._over.set()
            with anyio.CancelScope(shield=True):
                await self._agent.close()

    async def _open(self, cwd: str) -> CliEnding | None:
        launch = self._launch
        with anyio.move_on_after(_GREETING_SECS) as waiting:
            us = schema.Implementation(name="mur-mcp", version=__version__)
            await self._agent.initialize(PROTOCOL_VERSION, client_info=us)
        if waiting.cancelled_caught:
            return CliEnding("failed", f"it gave no ACP answer in {_GREETING_SECS} s; check inference.args")
        opened: schema.NewSessionResponse | schema.LoadSessionResponse
        if launch.resume:
            try:
                self._id, opened = launch.resume, await self._agent.load_session(cwd, launch.resume)
            except RequestError as error:
                if error.code == _AUTH_REQUIRED:
                    raise
                return CliEnding("no_session")
        else:
            opened = await self._agent.new_session(cwd)
            self._id = opened.session_id
        self._progress.opened(self._id)
        modes, wanted = opened.modes, self._setup.mode
        if modes and wanted in {mode.id for mode in modes.available_modes} - {modes.current_mode_id}:
            await self._agent.set_session_mode(self._id, wanted)
        if launch.model.model and launch.model.model not in (*launch.model.args, *self._setup.args):
            await self._choose_model(self._id, launch.model.model, opened.config_options or [])
        return None

    async def _choose_model(self, session_id: str, model: str, options: list[Any]) -> None:
        option = next((option for option in options if option.category == "model"), None)
        if option is None:
            remedy = "remove inference.model, and choose it in inference.args"
            raise MurError("E-RUN-005", f"{self._name} offers no choice of model over ACP", remedy)
        try:
            await self._agent.set_config_option(option.id, session_id, model)
        except RequestError:
            choices = [each.value for group in option.options for each in getattr(group, "options", [group])]
            what = f"{self._name} has no model {quoted(model)}"
            raise MurError("E-RUN-005", what, nearest(model, choices)) from None

    async def _prompt(self) -> CliEnding:
        launch, progress = self._launch, self._progress
        assert self._id
        spent = float(self._spent_file.read_text()) if launch.resume and self._spent_file.exists() else 0
        self._updates = updates = Updates(progress, spent)
        try:
            with self._prompting:
                block = schema.TextContentBlock(type="text", text=launch.first_words)
                response = await self._agent.prompt(self._id, [block])
                return updates.ending(response, self._pipes.result.get("usage"))
            await self._agent.cancel(self._id)
            return CliEnding("interrupted")
        finally:
            self._spent_file.write_text(str(updates.spent))
            for kind in sorted(updates.unasked_kinds & launch.restricted):
                progress.warn(f"made a call of kind `{kind}` unasked, so no policy applied")

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        if self._updates and session_id == self._id:
            self._updates.take(update)
            if self._updates.going_in_circles:
                self._prompting.cancel()

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        call = self._updates.call(tool_call, asking=True) if self._updates else None
        allowed = False
        if call:
            # The library calls us in a task of its own, which the job's cancel would not reach.
            decide, decision = anyio.create_memory_object_stream[bool](1)
            self._tasks.start_soon(self._decide, call, decide)
            with decision:
                allowed = await anext(decision, False)
        # Never "always": each call is for the policy to decide.
        kind = "allow_once" if allowed else "reject_once"
        if option := next((option for option in options if option.kind == kind), None):
            chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
            return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def _decide(self, call: AcpCall, allow: MemoryObjectSendStream[bool]) -> None:
        with allow, suppress(Refusal, anyio.BrokenResourceError):
            if tool := governing_tool(self._approvals.capsule, call.kind):
                await self._approvals.authorize(tool, {"title": call.title, **call.arguments})
                allow.send_nowait(True)
            else:
                self._approvals.note_refusal(call.kind, "the capsule's grants")
