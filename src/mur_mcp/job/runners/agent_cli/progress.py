"""What a CLI reports, put on the job's record and held to the job's bounds."""

import json
import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from mur_mcp.agent_clis.reports import Json, Reporter
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.errors import first_error
from mur_mcp.job.agent.toolbox import signature
from mur_mcp.job.seam import Acted, Iterated, Noted, Spent, Stop, Stopped, Warned
from mur_mcp.job.session import Approvals, Totals
from mur_mcp.models import prices
from mur_mcp.records.logs import OutputLog

_TRACED_CHARS = 4096
# The job names its session, and the name goes into arguments and file patterns.
_SESSION_ID = re.compile(r"\w[\w.:-]{0,200}")


class Progress(Reporter):
    """Takes one CLI's reports, whatever its transport. It writes the job's output, trace and totals."""

    def __init__(self, model: CliModel, output: OutputLog, totals: Totals, approvals: Approvals) -> None:
        self._model, self.output, self._totals, self.approvals = model, output, totals, approvals
        self._host, self._trace = approvals.host, approvals.trace
        self._billed = model.billed_as == "usage_billed"
        self._session_file = output.path.with_name("cli-session")
        self._unsaved: str | None = None
        saved = self._session_file.read_text() if self._session_file.exists() else ""
        self.saved_session = saved if _SESSION_ID.fullmatch(saved) else None
        self.steps, self._retrying = 0, False
        # Since the CLI last named its own cost: what we have reckoned, and the tokens that we could not.
        self._reckoned, self._unpriced = 0.0, 0
        self._went_on = anyio.Event()

    @asynccontextmanager
    async def bounded(self, max_turns: int | None, out_of_turns: Stop) -> AsyncIterator[None]:
        """Raises Stopped when the CLI begins a reply with its turns, money or time used up."""

        async def enforce() -> None:
            while True:
                await self._went_on.wait()
                self._went_on = anyio.Event()
                if self.steps > (max_turns or math.inf):
                    raise Stopped(out_of_turns)
                await self._host.permit_model_call()

        try:
            with first_error():
                async with anyio.create_task_group() as watching:
                    watching.start_soon(enforce)
                    yield
                    watching.cancel_scope.cancel()
        finally:
            self._resume_activity()
            if self._unpriced:
                what = f"ended before it said what its last {self._unpriced} tokens cost"
                self.warn(f"{what}; they are not in cost_usd")

    def warn(self, what: str) -> None:
        self._host.emit(Warned(f"{self._model.command} {what}"))

    def opened(self, session: str) -> None:
        if session != self.saved_session and _SESSION_ID.fullmatch(session):
            self._unsaved = session

    def stepped(self) -> None:
        # A CLI names its session before it is on disk, and until the model speaks there is nothing to resume.
        if self._unsaved:
            self._session_file.write_text(self._unsaved)
            self.saved_session, self._unsaved = self._unsaved, None
        self.steps += 1
        self._totals.turns += 1
        self._host.emit(Iterated(self._totals.turns))
        self._resume_activity()
        if self.steps > 1:
            self._went_on.set()

    def said(self, text: str, *, fresh: bool = True) -> None:
        if fresh:
            self.output.clear()
        self.output.write_text(text)
        self._resume_activity()

    def called(self, tool: str, arguments: Json) -> None:
        self._totals.tool_calls += 1
        hidden = self.approvals.capsule.manifest.trace.capture == "none"
        shown = None if hidden else json.dumps(arguments)[:_TRACED_CHARS]
        self._trace.write("tool_call", turn=self._totals.turns - 1, tool_name=tool, input=shown)
        self._host.emit(Acted(frozenset({signature(tool, arguments)}), advanced=False))

    def refused(self, tool: str) -> None:
        self.approvals.note_refusal(tool, f"{self._model.provider}'s own permissions")

    def retrying(self, why: str) -> None:
        self._retrying = True
        self._trace.write("inference_retry", model=self._model.model, reason=why[:_TRACED_CHARS])
        self._host.emit(Noted(activity=f"{self._model.command} is retrying: {why[:200]}"))

    def used(
        self, model: str, usage: prices.Usage, *, charged_later: bool = False, paid: bool = False
    ) -> None:
        priced = self._model.model_copy(update={"model": model or self._model.model})
        self._totals.input_tokens += usage.input
        self._totals.output_tokens += usage.output
        tokens = {"input_tokens": usage.input, "output_tokens": usage.output}
        self._trace.write("inference", turn=max(self._totals.turns - 1, 0), **tokens, model=priced.model)
        if not self._billed or paid:
            return
        if charged_later and not prices.is_priced(priced):
            self._unpriced += usage.input + usage.output
        else:
            self._reckoned += (usd := prices.cost(priced, usage))
            self._host.emit(Spent(usd))

    def charged(self, usd: float) -> None:
        if self._billed and 0 <= usd < math.inf:
            self._host.emit(Spent(usd - self._reckoned))
            self._reckoned, self._unpriced = 0, 0

    def _resume_activity(self) -> None:
        if self._retrying:
            self._retrying = False
            self._host.emit(Noted(activity=""))
