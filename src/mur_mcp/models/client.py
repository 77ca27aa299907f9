"""Asking a chain of models: retries and fallbacks, but never after text has arrived."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urljoin, urlsplit

import anyio
import httpx2

from mur_mcp.config.models import LOOPBACK_HOSTS, Model
from mur_mcp.errors import MurError
from mur_mcp.models import prices, reply_bound
from mur_mcp.models.batches import Pacer
from mur_mcp.models.chat_api import ChatDraft
from mur_mcp.models.connections import Connections
from mur_mcp.models.draft import Draft
from mur_mcp.models.exchange import exchange
from mur_mcp.models.keys import check_key
from mur_mcp.models.messages import ContextOverflow, Listener, ReasoningRefused, Reply, Request
from mur_mcp.models.messages_api import MessagesDraft
from mur_mcp.models.providers import Api, api_of, endpoint
from mur_mcp.models.responses_api import ResponsesDraft
from mur_mcp.models.retries import Candidate, next_candidate
from mur_mcp.models.silence import Silence, silence_bounds
from mur_mcp.models.trouble import Trouble

_DRAFTS: dict[Api, type[Draft]] = {"chat": ChatDraft, "responses": ResponsesDraft, "messages": MessagesDraft}
_CONTEXT_FULL = ("model_context_window_exceeded", "model_length")
_LOOK_UP_SECS = 2


class Client:
    """A machine's way to all its models."""

    def __init__(self) -> None:
        self.connections = Connections()
        self._pacer = Pacer()
        # What refusals have taught us, by the entry as it is configured.
        self._corrected: dict[str, Model] = {}

    async def aclose(self) -> None:
        await self.connections.aclose()

    async def complete(
        self,
        chain: Sequence[Model],
        request: Request,
        listener: Listener,
        *,
        first_delta: object,
        idle: object,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> Reply:
        """`on_wait` is told of each pause before another attempt, and given "" when the pause is over."""
        candidates = [Candidate(model) for model in chain]
        while candidate := next_candidate(candidates, now := anyio.current_time()):
            model = candidate.model
            if (pause := (candidate.due or 0) - now) > 0:
                on_wait(f"trying again in {pause:.0f}s: {candidate.failure}")
                await anyio.sleep(pause)
                on_wait("")
            outcome = await self._ask(model, request, listener, silence_bounds(model, first_delta, idle)[0])
            if isinstance(outcome, Reply):
                return outcome
            if outcome.overflow:
                raise ContextOverflow("E-LLM-003", f"{model.model}: {outcome.why}")
            if outcome.stale_reasoning and any(message.private for message in request.messages):
                raise ReasoningRefused("E-LLM-002", f"{model.model}: {outcome.why}")
            listener.retrying(model, outcome.why)
            candidate.failed(outcome, anyio.current_time())
        overloaded = any(each.trouble and each.trouble.overloaded for each in candidates)
        remedy = "resume the job later, or raise the model's retry_for in models.yaml" if overloaded else None
        raise MurError("E-LLM-002", "; ".join(each.failure for each in candidates), remedy)

    async def ollama_context(self, model: Model) -> int | None:
        """The context with which Ollama has loaded the model, if it says."""
        url = urljoin(endpoint(model).rpartition("/v1/")[0] + "/", "api/ps")
        with (
            anyio.move_on_after(_LOOK_UP_SECS),
            suppress(httpx2.HTTPError, ValueError, KeyError, TypeError),
            self.connections.borrowed(direct=_is_direct(model)) as http,
        ):
            for loaded in (await http.get(url)).json()["models"]:
                if loaded["name"] in (model.model, f"{model.model}:latest"):
                    return int(loaded["context_length"]) or None
        return None

    async def _ask(
        self, model: Model, request: Request, listener: Listener, bounds: Silence
    ) -> Reply | Trouble:
        """Asks again at once if the refusal shows a wrong guess of ours."""
        entry = model.model_dump_json()
        known = self._corrected.get(entry, model).model_copy(update={"secret": model.secret})
        outcome = await self._attempt(known, request, listener, bounds)
        if isinstance(outcome, Reply) or not outcome.rejected:
            return outcome
        better = reply_bound.corrected(known, outcome.why)
        if better is None:
            return outcome
        listener.retrying(model, outcome.why)
        again = await self._attempt(better, request, listener, bounds)
        if isinstance(again, Reply) and not outcome.overflow:
            self._corrected[entry] = better
        return again

    async def _attempt(
        self, model: Model, request: Request, listener: Listener, bounds: Silence
    ) -> Reply | Trouble:
        key, draft = await check_key(model), _DRAFTS[api_of(model)](model, listener.text)
        params = {name: value for name, value in model.params.items() if name not in reply_bound.FIELDS}
        body = json.dumps(params | draft.body(request)).encode()
        headers = draft.headers(key) | {"Content-Type": "application/json"}
        try:
            with self.connections.borrowed(direct=_is_direct(model)) as http:
                post = http.build_request("POST", endpoint(model), content=body, headers=headers)
                trouble = await exchange(http, post, draft, bounds, self._pacer)
        finally:
            # Also on a cancel: what was produced is billed.
            usage = draft.billed(len(body))
            if draft.chars or draft.usage.input or draft.finish_reason:
                listener.spent(prices.cost(model, usage))
        if trouble:
            # Providers quote a refused key back.
            why = trouble.why.replace(key, "[key]") if key else trouble.why
            trouble = replace(trouble, why=" ".join(why.split())[:400])
            if not draft.text.strip():
                return trouble
        message, ending, detail = draft.conclude(request)
        full = draft.finish_reason in _CONTEXT_FULL
        reply = Reply(message, ending, model, usage.input, usage.output, detail, context_full=full)
        return _cut_by(trouble, reply, bounds) if trouble else reply


def _cut_by(trouble: Trouble, reply: Reply, bounds: Silence) -> Reply:
    said = "was overloaded" if trouble.overloaded else f"failed ({trouble.why[:160]})"
    return replace(
        reply,
        detail=trouble.why,
        bound=trouble.bound,
        bound_seconds=bounds.get(trouble.bound or ""),
        provider_error=said if trouble.reported else "",
    )


def _is_direct(model: Model) -> bool:
    return urlsplit(endpoint(model)).hostname in LOOPBACK_HOSTS
