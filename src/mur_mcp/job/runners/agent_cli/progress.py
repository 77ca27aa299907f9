"""What a CLI reports, put on the job's record and held to the job's bounds."""

import json
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from mur_mcp.agent_clis import events
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.job.agent.stops import out_of_turns
from mur_mcp.job.agent.tools.toolbox import signature
from mur_mcp.job.seam import Acted, Iterated, Noted, Spent, Stop, Stopped, Warned
from mur_mcp.job.session import Session
from mur_mcp.models import prices

_TRACED_CHARS = 4096
# The job names its session, and the name goes into arguments and file patterns.
_SESSION_ID = re.compile(r"\w[\w.:-]{0,200}")


class Progress:
    """Takes one CLI's events, whatever its transport."""

    def __init__(self, session: Session, model: CliModel) -> None:
        self._session, self._model = session, model
        self._billed = model.billed_as == "usage_billed"
        self._session_file = session.output.path.with_name("cli-session")
        self._unsaved: str | None = None
        saved = self._session_file.read_text() if self._session_file.exists() else ""
        self.saved_session = saved if _SESSION_ID.fullmatch(saved) else None
        self.steps, self._retrying = 0, False
        # Since the CLI last named its own cost: what we have reckoned, and the tokens that we could not.
        self._reckoned, self._unpriced = 0.0, 0
        self._went_on = anyio.Event()
        self.stop: Stop | None = None

    @asynccontextmanager
    async def bounded(self) -> AsyncIterator[None]:
        """Cancelled, with `stop` set, when the CLI begins a reply with its turns, money or time used up."""
        if self._billed:  # loads the price list, which is slow
            await self._session.machine.in_thread(prices.is_priced, self._model)
        try:
            async with anyio.create_task_group() as watching:
                watching.start_soon(self._enforce_bounds, watching.cancel_scope)
                yield
                watching.cancel_scope.cancel()
        finally:
            self._resume_activity()
            if self._unpriced:
                what = (
                    f"{self._model.command} ended before it said what its last {self._unpriced} tokens cost"
                )
                self._session.host.emit(Warned(f"{what}; they are not in cost_usd"))

    def take(self, event: events.Event) -> None:
        session = self._session
        match event:
            case events.Opened(name) if name != self.saved_session and _SESSION_ID.fullmatch(name):
                self._unsaved = name
            case events.Stepped():
                self._step()
            case events.Said(text, fresh):
                if fresh:
                    session.output.clear()
                session.output.write_text(text)
                self._resume_activity()
            case events.Called():
                self._record_call(event)
            case events.Refused(tool):
                session.approvals.note_refusal(
                    " ".join(tool.split())[:100], f"{self._model.provider}'s own permissions"
                )
            case events.Retrying(why):
                self._retrying = True
                session.trace.write("inference_retry", model=self._model.model, reason=why[:_TRACED_CHARS])
                session.host.emit(Noted(activity=f"{self._model.command} is retrying: {why[:200]}"))
            case events.Used():
                self._record_usage(event)
            case events.Charged(usd) if self._billed and 0 <= usd < math.inf:
                session.host.emit(Spent(usd - self._reckoned))
                self._reckoned, self._unpriced = 0, 0

    async def _enforce_bounds(self, work: anyio.CancelScope) -> None:
        inference = self._session.capsule.manifest.inference
        assert inference
        try:
            while True:
                await self._went_on.wait()
                self._went_on = anyio.Event()
                if self.steps > (inference.max_turns or math.inf):
                    raise Stopped(out_of_turns(self._session))
                await self._session.host.permit_model_call()
        except Stopped as stopped:
            self.stop = stopped.stop
            work.cancel()

    def _step(self) -> None:
        # A CLI names its session before it is on disk, and until the model speaks there is nothing to resume.
        if self._unsaved:
            self._session_file.write_text(self._unsaved)
            self.saved_session, self._unsaved = self._unsaved, None
        self.steps += 1
        self._session.totals.turns += 1
        self._session.host.emit(Iterated(self._session.totals.turns))
        self._resume_activity()
        if self.steps > 1:
            self._went_on.set()

    def _resume_activity(self) -> None:
        if self._retrying:
            self._retrying = False
            self._session.host.emit(Noted(activity=""))

    def _record_call(self, call: events.Called) -> None:
        session = self._session
        session.totals.tool_calls += 1
        hidden = session.capsule.manifest.trace.capture == "none"
        shown = None if hidden else json.dumps(call.arguments)[:_TRACED_CHARS]
        session.trace.write("tool_call", turn=session.totals.turns - 1, tool_name=call.name, input=shown)
        session.host.emit(Acted(frozenset({signature(call.name, call.arguments)}), advanced=False))

    def _record_usage(self, used: events.Used) -> None:
        session, usage = self._session, used.usage
        model = self._model.model_copy(update={"model": used.model or self._model.model})
        session.totals.input_tokens += usage.input
        session.totals.output_tokens += usage.output
        tokens = {"input_tokens": usage.input, "output_tokens": usage.output}
        session.trace.write("inference", turn=max(session.totals.turns - 1, 0), **tokens, model=model.model)
        if not self._billed or used.paid:
            return
        if used.charged_later and not prices.is_priced(model):
            self._unpriced += usage.input + usage.output
        else:
            self._reckoned += (usd := prices.cost(model, usage))
            session.host.emit(Spent(usd))
