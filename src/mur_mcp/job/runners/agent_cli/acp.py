"""`transport: acp`: one prompt to an Agent Client Protocol agent, whose requests meet our tool policy."""

import json
import math
import re
from contextlib import suppress
from typing import Any, cast

import anyio
from acp import PROTOCOL_VERSION, Client, RequestError, connect_to_agent, schema
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream
from pydantic import ValidationError

from mur_mcp.agent_clis import events
from mur_mcp.agent_clis.acp_updates import ToolCall, Updates
from mur_mcp.agent_clis.events import Ended, JsonLines
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.job.runners.agent_cli.policy import governing_tool
from mur_mcp.job.runners.agent_cli.progress import Progress
from mur_mcp.job.runners.agent_cli.start import Start
from mur_mcp.job.seam import Noted, Warned
from mur_mcp.job.session import Session
from mur_mcp.process.process import Exit, Process
from mur_mcp.records.logs import OutputLog
from mur_mcp.version import __version__

_AUTH_REQUIRED = -32000
_GREETING_SECS = 120
# Short, since a server that is leaving has 400 ms in all.
_CANCEL_SECS = 0.2
_EXIT_SECS = 3
_OWN_WORD = (
    "the ending is the agent's own word: ACP agents also say end_turn after a cut reply or an HTTP error. "
    "To be sure, follow it with a job that runs the tests"
)


async def drive(
    session: Session, start: Start, progress: Progress, errors: OutputLog
) -> tuple[Ended | None, Exit | None]:
    process = await session.sandbox.spawn(start.argv, interactive=True, split_stderr=True, env=start.env)
    pipes = _Pipes(process)
    # The agent is told to cancel before it is stopped, so that its session is left whole.
    talking = anyio.CancelScope(shield=True)
    conversation = _Conversation(session, start, progress, pipes)

    async def talk() -> None:
        with talking:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pipes.pump, errors)
                await conversation.run(tasks)
                process.close_input()
                talking.deadline = anyio.current_time() + _EXIT_SECS

    async with anyio.create_task_group() as outer:
        outer.start_soon(talk)
        try:
            await conversation.over.wait()
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(_CANCEL_SECS, shield=True):
                await conversation.cancel()
            talking.cancel()
            raise
    return conversation.ended, pipes.status


class _Pipes:
    """The ACP library's transport, over a sandboxed process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._arrive, self._arrived = anyio.create_memory_object_stream[dict[str, Any]](math.inf)
        self.status: Exit | None = None

    async def pump(self, errors: OutputLog) -> None:
        with self._arrive:
            self.status = await self._process.pump(JsonLines(self._keep).feed, errors.write)

    def _keep(self, message: dict[str, Any]) -> None:
        with suppress(anyio.BrokenResourceError):
            self._arrive.send_nowait(message)

    async def send(self, message: dict[str, Any]) -> None:
        await self._process.send(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        return await anext(self._arrived, None)

    async def close(self) -> None:
        self._arrived.close()


class _Conversation:
    """Our side of the protocol."""

    def __init__(self, session: Session, start: Start, progress: Progress, pipes: _Pipes) -> None:
        self._session, self._start, self._progress = session, start, progress
        self._name = start.launch.model.command
        self._agent = connect_to_agent(cast(Client, self), pipes)
        self._spent_file = session.output.path.with_name("cli-session-cost")
        self._id: str | None = None
        # None until the prompt is sent: an agent that reopens a session replays it first.
        self._updates: Updates | None = None
        self._prompting = anyio.CancelScope()
        self.over = anyio.Event()
        self.ended: Ended | None = None

    async def run(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        try:
            self.ended = await self._open() or await self._prompt()
        except RequestError as error:
            unauthorized = error.code in (_AUTH_REQUIRED, 401) or re.search(r"\b401\b", str(error))
            details = f" {json.dumps(error.data)}" if error.data else ""
            self.ended = Ended("no_login" if unauthorized else "failed", f"{error}{details}"[:1000])
        except ValidationError as error:
            self.ended = Ended("failed", f"its answer is not ACP: {quoted(error.errors()[0]['msg'])}")
        except ConnectionError:
            pass  # it has exited, and is judged by that
        finally:
            self.over.set()
            with anyio.CancelScope(shield=True):
                await self._agent.close()

    async def cancel(self) -> None:
        if self._id and self._updates:
            with suppress(ConnectionError):
                await self._agent.cancel(self._id)
                await self.over.wait()

    async def _open(self) -> Ended | None:
        launch, cwd = self._start.launch, str(self._session.sandbox.cwd)
        with anyio.move_on_after(_GREETING_SECS) as waiting:
            us = schema.Implementation(name="mur-mcp", version=__version__)
            await self._agent.initialize(PROTOCOL_VERSION, client_info=us)
        if waiting.cancelled_caught:
            return Ended("failed", f"it gave no ACP answer in {_GREETING_SECS} s; check inference.args")
        opened: schema.NewSessionResponse | schema.LoadSessionResponse
        if launch.resume:
            try:
                self._id, opened = launch.resume, await self._agent.load_session(cwd, launch.resume)
            except RequestError as error:
                if error.code == _AUTH_REQUIRED:
                    raise
                return Ended("no_session")
        else:
            opened = await self._agent.new_session(cwd)
            self._id = opened.session_id
        self._progress.take(events.Opened(self._id))
        modes, wanted = opened.modes, self._start.mode
        if modes and wanted in {mode.id for mode in modes.available_modes} - {modes.current_mode_id}:
            await self._agent.set_session_mode(self._id, wanted)
        if launch.model.model and launch.model.model not in self._start.argv:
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

    async def _prompt(self) -> Ended:
        launch, host = self._start.launch, self._session.host
        assert self._id
        if launch.budget_usd is not None:
            what = f"{self._name} may report its spend only at the end of its task"
            host.emit(Warned(f"{what}, so cost_usd is not enforced within one job; set a deadline too"))
        spent = float(self._spent_file.read_text()) if launch.resume and self._spent_file.exists() else 0
        self._updates = updates = Updates(self._progress.take, spent)
        text = "\n\n".join(filter(None, (None if launch.resume else launch.system, self._start.prompt)))
        try:
            with self._prompting:
                block = schema.TextContentBlock(type="text", text=text)
                ended = updates.ending(await self._agent.prompt(self._id, [block]))
                host.emit(Noted(note=_OWN_WORD if ended.verdict == "done" else ""))
                return ended
            await self._agent.cancel(self._id)
            return Ended("interrupted")
        finally:
            self._spent_file.write_text(str(updates.spent))
            for kind in sorted(updates.unasked_kinds & launch.restricted):
                host.emit(Warned(f"{self._name} made a call of kind `{kind}` unasked, so no policy applied"))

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

    async def _decide(self, call: ToolCall, allow: MemoryObjectSendStream[bool]) -> None:
        with allow, suppress(Refusal, anyio.BrokenResourceError):
            if tool := governing_tool(self._session.capsule, call.kind):
                await self._session.approvals.authorize(tool, {"title": call.title, **call.arguments})
                allow.send_nowait(True)
            else:
                self._session.approvals.note_refusal(call.kind, "the capsule's grants")
