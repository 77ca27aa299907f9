"""Asking a chain of models: retries and fallbacks, but never after text has arrived."""

import json
import random
from collections.abc import Sequence
from dataclasses import replace

import anyio
import httpx2

from mur_mcp.config.models import Model
from mur_mcp.errors import MurError
from mur_mcp.llm import prices
from mur_mcp.llm.chat_api import ChatDraft
from mur_mcp.llm.draft import Draft
from mur_mcp.llm.exchange import Trouble, exchange
from mur_mcp.llm.keys import check_key
from mur_mcp.llm.messages import ContextOverflow, Listener, Reply, Request
from mur_mcp.llm.messages_api import MessagesDraft
from mur_mcp.llm.providers import Api, api_of, endpoint
from mur_mcp.llm.responses_api import ResponsesDraft
from mur_mcp.llm.silence import Silence, silence_bounds

ATTEMPTS = 3
_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS, _CONNECT_SECS = 0.5, 120, 30
_DRAFTS: dict[Api, type[Draft]] = {"chat": ChatDraft, "responses": ResponsesDraft, "messages": MessagesDraft}


class Client:
    def __init__(self) -> None:
        self._pools: dict[bool, httpx2.AsyncClient] = {}

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    async def complete(
        self,
        chain: Sequence[Model],
        request: Request,
        listener: Listener,
        *,
        first_delta: object,
        idle: object,
    ) -> Reply:
        failures = []
        for model in chain:
            bounds = silence_bounds(model, first_delta, idle)[0]
            for attempt in range(1, ATTEMPTS + 1):
                outcome = await self._attempt(model, request, listener, bounds)
                if isinstance(outcome, Reply):
                    return outcome
                if outcome.overflow:
                    raise ContextOverflow("E-LLM-003", f"{model.model}: {outcome.why}")
                listener.retrying(model, outcome.why)
                backoff = _FIRST_PAUSE_SECS * 2 ** (attempt - 1) * random.uniform(1, 1.25)
                pause = backoff if outcome.retry_after is None else outcome.retry_after
                if not outcome.retry or attempt == ATTEMPTS or pause > _LONGEST_PAUSE_SECS:
                    tried = f"{attempt} attempt{'s' * (attempt > 1)}"
                    failures.append(
                        f"{model.model} gave no answer in {tried}: "
                        f"{'timeout: ' * bool(outcome.bound)}{outcome.why}"
                    )
                    break
                await anyio.sleep(pause)
        raise MurError("E-LLM-002", "; ".join(failures))

    async def _attempt(
        self, model: Model, request: Request, listener: Listener, bounds: Silence
    ) -> Reply | Trouble:
        key, draft = await check_key(model), _DRAFTS[api_of(model)](model, listener.text)
        body = json.dumps(model.params | draft.body(request)).encode()
        headers = draft.headers(key) | {"Content-Type": "application/json"}
        pool = self._pool(model)
        try:
            trouble = await exchange(
                pool,
                pool.build_request("POST", endpoint(model), content=body, headers=headers),
                draft,
                bounds,
            )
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
        message, ending, detail = draft.conclude()
        bound = trouble.bound if trouble else None
        detail = trouble.why if trouble else detail
        return Reply(
            message, ending, model, usage.input, usage.output, detail, bound, bounds.get(bound or "")
        )

    def _pool(self, model: Model) -> httpx2.AsyncClient:
        """Loopback never goes through the environment's proxy."""
        direct = model.on_loopback or (model.billed_as == "local" and not model.base_url)
        if direct not in self._pools:
            self._pools[direct] = httpx2.AsyncClient(
                timeout=httpx2.Timeout(None, connect=_CONNECT_SECS),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
                trust_env=not direct,
            )
        return self._pools[direct]
