"""What a CLI and its model say to each other, overheard at the gateway.

It does not depend on the CLI's own word: it counts each request's cost before the next may go, and knows how
the last reply really ended.
"""

import json
import re
from contextlib import suppress
from typing import Any

import anyio
import httpx2

from mur_mcp.agent_clis.gemini import GeminiDraft
from mur_mcp.agent_clis.keys import Service
from mur_mcp.agent_clis.reports import CliEnding
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.job.agent_cli.progress import Progress
from mur_mcp.models.client import draft_for
from mur_mcp.models.draft import Draft
from mur_mcp.models.exchange import FIRST_DELTA, IDLE, Trouble, exchange
from mur_mcp.models.messages import ModelRequest
from mur_mcp.models.prices import Usage, is_priced
from mur_mcp.sandbox.network.passage import Passage

# A CLI has silence bounds of its own.
_NO_BOUNDS = dict.fromkeys((FIRST_DELTA, IDLE), 7 * 24 * 3600.0)
_GEMINI = re.compile(r".*?(?:models/([^/:]+))?:(?:streamG|g)enerateContent.*")


class ModelTraffic:
    """Watches the gateways of one start of a CLI."""

    def __init__(self, model: CliModel, progress: Progress) -> None:
        self._model, self._progress = model, progress
        self._open: dict[Passage, anyio.Event] = {}
        self._begun = self._judged = 0
        self._last: CliEnding | None = None

    async def watch(self, service: Service, passage: Passage) -> None:
        await self._catch_up()
        if passage.method == "POST" and not await self._progress.may_ask():
            passage.refusal = "this job has reached one of its bounds"
            return
        gemini = _GEMINI.fullmatch(passage.path)
        draft = GeminiDraft(self._model, lambda _: None) if gemini else draft_for(passage.path, self._model)
        if not draft or passage.method != "POST":
            with suppress(httpx2.HTTPError):
                await passage.send()
            return
        self._progress.metered, self._open[passage] = True, anyio.Event()
        self._begun = number = self._begun + 1
        status, trouble, figures = None, None, self._progress.figures_given

        async def send() -> httpx2.Response:
            nonlocal status
            response = await passage.send()
            status = response.status_code
            response.headers.setdefault("content-type", "text/event-stream")
            return response

        try:
            trouble = await exchange(send, draft, _NO_BOUNDS)
        finally:
            asked = _request_in(passage.body)
            if self._model.billed_as == "usage_billed" and (draft.chars or draft.usage.input):
                model = self._priced(service, str((gemini and gemini[1]) or asked.get("model", "")))
                self._bill(model, draft.billed(len(passage.body)), figures)
            self._open.pop(passage).set()
        # A request with no tools is beside the task: for a title, a summary or a choice of model.
        if asked.get("tools") and number > self._judged:
            self._judged, self._last = number, _ending(draft, trouble, status)

    async def ending(self) -> CliEnding | None:
        """How the task's last reply ended. None if the gateway saw none."""
        await self._catch_up()
        return self._last

    async def _catch_up(self) -> None:
        """Until each reply that has ended has been read."""
        for passage, read in list(self._open.items()):
            if passage.over:
                await read.wait()

    def _bill(self, model: CliModel, usage: Usage, figures_before: int) -> None:
        # An assumed price is not added to a figure of the CLI's own that may cover this request.
        if is_priced(model) or figures_before == self._progress.figures_given:
            # claude names its own figure at the end, and has a cap of its own meanwhile.
            later = (model.provider, model.transport) == ("claude", "process")
            self._progress.spend(model, usage, charged_later=later)

    def _priced(self, service: Service, name: str) -> CliModel:
        facts = {"model": name, **service.prices.get(name, {})}
        if service.provider:
            facts |= {"provider": service.provider, "billing": None}
        return self._model.model_copy(update=facts)


def _request_in(body: bytearray) -> dict[str, Any]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        asked = json.loads(body)
        return {**asked.get("request", {}), **asked}
    return {}


def _ending(draft: Draft, trouble: Trouble | None, status: int | None) -> CliEnding:
    if trouble and (status is None or status >= 300 or (trouble.reported and not draft.chars)):
        return CliEnding("no_login" if trouble.unauthorized else "failed", trouble.why[:1000])
    ending = draft.conclude(ModelRequest("", (), ()))[1]
    match ending:
        case "interrupted" | "max_tokens" | "refusal":
            return CliEnding(ending)
    return CliEnding("done")
