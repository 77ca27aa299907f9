"""What a CLI reports, put on the job's record and held to the job's bounds."""

import json
import math
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

import anyio

from mur_mcp.agent_clis.reports import Json, Reporter
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.models import Model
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
        # Dollars: by our prices, by the CLI's figures, at an assumed rate since its last, and told so far.
        self._reckoned = self._its_own = self._assumed = self._told = 0.0
        # Tokens of an unknown price, which the CLI is still to name.
        self._unpriced = 0
        # Set once the gateway has seen a request. The CLI's own token counts then add no cost.
        self.metered = False
        self.figures_given = 0
        self._halted: Stop | None = None
        self._permitting = anyio.Lock()
        self._went_on = anyio.Event()

    @asynccontextmanager
    async def bounded(
        self, max_turns: int | None, out_of_turns: Stop, beside: Callable[[], Coroutine[None, None, None]]
    ) -> AsyncIterator[None]:
        """Raises Stopped when the CLI begins a reply with its turns, money or time used up.

        `beside` runs for as long.
        """

        async def enforce() -> None:
            while True:
                await self._went_on.wait()
                self._went_on = anyio.Event()
                if self._halted or self.steps > (max_turns or math.inf):
                    raise Stopped(self._halted or out_of_turns)
                # A reply that the gateway let through is paid for, and may be the last.
                if not (self.metered and self._billed):
                    await self._permit()

        try:
            with first_error():
                async with anyio.create_task_group() as watching:
                    watching.start_soon(enforce)
                    watching.start_soon(beside)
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
        if not (paid or self.metered):
            self.spend(priced, usage, charged_later=charged_later)

    def charged(self, usd: float) -> None:
        if self._billed and 0 <= usd < math.inf:
            self._its_own += usd
            self.figures_given += 1
            # The gateway also sees what the CLI leaves out, such as the requests of the job's own commands.
            self._reckoned = self._reckoned if self.metered else self._its_own
            self._assumed = self._unpriced = 0
            self._tell()

    def spend(self, model: Model, usage: prices.Usage, *, charged_later: bool = False) -> None:
        if not self._billed:
            return
        if prices.is_priced(model):
            self._reckoned += prices.cost(model, usage)
        elif charged_later:
            self._unpriced += usage.input + usage.output
        else:
            self._assumed += prices.cost(model, usage)
        self._tell()

    async def may_ask(self) -> bool:
        """Whether another request may go to the model. If not, the work is being stopped."""
        try:
            if self._billed and not self._halted:
                await self._permit()
        except Stopped as stopped:
            self._halted = stopped.stop
            self._went_on.set()
        return not self._halted

    async def _permit(self) -> None:
        async with self._permitting:
            await self._host.permit_model_call()

    def _tell(self) -> None:
        if (total := max(self._reckoned, self._its_own) + self._assumed) != self._told:
            self._host.emit(Spent(total - self._told))
            self._told = total

    def _resume_activity(self) -> None:
        if self._retrying:
            self._retrying = False
            self._host.emit(Noted(activity=""))
