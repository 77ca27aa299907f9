"""Asking a chain of models: retries and fallbacks, but never after text has arrived."""

import json
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import urljoin, urlsplit

import anyio
import httpx2

from mur_mcp.config.manifest import Inference
from mur_mcp.config.models import LOOPBACK_HOSTS, Model
from mur_mcp.errors import MurError
from mur_mcp.models import prices
from mur_mcp.models.chat_api import ChatDraft
from mur_mcp.models.draft import CONTEXT_FULL, Draft
from mur_mcp.models.driver_api import DriverDraft
from mur_mcp.models.exchange import Pacer, Silence, Trouble, exchange, silence_bounds
from mur_mcp.models.messages import ContextOverflow, ModelReply, ModelRequest, ReasoningRefused, ReplyListener
from mur_mcp.models.messages_api import MessagesDraft
from mur_mcp.models.providers import API_PATHS, BOUND_FIELDS, Api, api_of, check_key, corrected, endpoint
from mur_mcp.models.responses_api import ResponsesDraft

_CONNECT_SECS = 30
# httpcore looks at every connection of a pool whenever a request starts or ends.
_POOL_SIZE = 16


class ModelClient:
    """What a machine's agents share: HTTP connections, and what providers' refusals have taught us."""

    def __init__(self) -> None:
        self.pacer = Pacer()
        # Each model with our wrong guesses mended, by the entry as it is configured.
        self.corrected: dict[str, Model] = {}
        # The users of each pool. Loopback has its own, which never go through the environment's proxy.
        self._pools: dict[bool, dict[httpx2.AsyncClient, int]] = {True: {}, False: {}}
        self._tls: ssl.SSLContext | None = None

    def new_client(self, url: str, **options: Any) -> httpx2.AsyncClient:
        try:
            self._tls = self._tls or httpx2.create_ssl_context()
        except OSError as error:
            what = f"the trusted certificates cannot be read: {error.strerror}"
            raise MurError("E-NET-001", what, "correct SSL_CERT_FILE or SSL_CERT_DIR") from None
        try:
            timeout, proxied = httpx2.Timeout(None, connect=_CONNECT_SECS), not _is_loopback(url)
            return httpx2.AsyncClient(timeout=timeout, verify=self._tls, trust_env=proxied, **options)
        except (ImportError, ValueError, httpx2.InvalidURL):
            # Not the error's own text, which could hold the proxy's password.
            what = "the proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY, or NO_PROXY's list, cannot be used"
            remedy = "give the server an http://, https://, socks5:// or socks5h:// proxy, or none"
            raise MurError("E-NET-001", what, remedy) from None

    @contextmanager
    def borrowed(self, url: str) -> Iterator[httpx2.AsyncClient]:
        """A pool with room for one more request."""
        pools = self._pools[_is_loopback(url)]
        pool = next((pool for pool, users in pools.items() if users < _POOL_SIZE), None)
        pool = pool or self.new_client(url)
        pools[pool] = pools.get(pool, 0) + 1
        try:
            yield pool
        finally:
            pools[pool] -= 1

    async def aclose(self) -> None:
        for pool in (*self._pools[True], *self._pools[False]):
            await pool.aclose()


ATTEMPTS = 3
_FIRST_PAUSE_SECS, _LONGEST_BACKOFF_SECS = 0.5, 30
# Where a provider asks for a longer pause than this, the next model is asked meanwhile.
_LONGEST_PAUSE_SECS = 120


@dataclass
class Candidate:
    """A model of the chain, and how asking it has gone."""

    model: Model
    attempts: int = 0
    trouble: Trouble | None = None
    # The earliest time at which to ask it again; None once it is given up.
    due: float | None = 0
    overloaded_since: float | None = None
    # Failures other than overloads, of which it is allowed ATTEMPTS.
    faults: int = 0

    def failed(self, trouble: Trouble, now: float) -> None:
        self.attempts, self.trouble = self.attempts + 1, trouble
        backoff = min(_FIRST_PAUSE_SECS * 2 ** min(self.attempts - 1, 16), _LONGEST_BACKOFF_SECS)
        backoff *= random.uniform(1, 1.25)
        pause = backoff if trouble.retry_after is None else trouble.retry_after
        if trouble.overloaded:
            self.overloaded_since = self.overloaded_since or now
            pause = pause if self.attempts < ATTEMPTS else max(pause, backoff)
            again = now + pause <= self.overloaded_since + self.model.retry_for
        else:
            self.faults += 1
            again = trouble.retry and self.faults < ATTEMPTS and pause <= _LONGEST_PAUSE_SECS
        self.due = now + pause if again else None

    @property
    def failure(self) -> str:
        assert self.trouble
        tried = f"{self.attempts} attempt{'s' * (self.attempts > 1)}"
        kind = "timeout: " if self.trouble.bound else "overloaded: " if self.trouble.overloaded else ""
        kind = "its account is out of credit, or at its spending cap: " if self.trouble.out_of_money else kind
        return f"{self.model.model} gave no answer in {tried}: {kind}{self.trouble.why}"


def next_candidate(chain: Sequence[Candidate], now: float) -> Candidate | None:
    """Each has its first attempts in the chain's order. Then those that are overloaded take turns."""
    left = [each for each in chain if each.due is not None]
    fresh = (
        each for each in left if each.attempts < ATTEMPTS and (each.due or 0) - now <= _LONGEST_PAUSE_SECS
    )
    return next(fresh, None) or min(left, key=lambda each: each.due or 0, default=None)


_DRAFTS: dict[Api, type[Draft]] = {"chat": ChatDraft, "responses": ResponsesDraft, "messages": MessagesDraft}
_LOOK_UP_SECS = 2
# Fills in a draft from a request and a key, as `exchange` does.
AskDriver = Callable[[Draft, bytes, str | None, Silence], Awaitable[Trouble | None]]


def draft_for(path: str, model: Model, on_text: Callable[[str], None] = lambda _: None) -> Draft | None:
    """For the wire format that is served under a URL's path."""
    api = next((api for api, end in API_PATHS.items() if path.partition("?")[0].endswith(end)), None)
    return _DRAFTS[api](model, on_text) if api else None


@dataclass
class ModelChain:
    """One job's model and its fallbacks. It reads each key once, and again if the provider refuses it."""

    client: ModelClient
    models: Sequence[Model]
    inference: Inference
    # What speaks to the first model, in place of our own client.
    driver: AskDriver | None = None
    _keys: dict[object, str | None] = field(default_factory=dict)

    async def complete(self, request: ModelRequest, listener: ReplyListener) -> ModelReply:
        candidates = [Candidate(model) for model in self.models]
        while candidate := next_candidate(candidates, now := anyio.current_time()):
            model = candidate.model
            if (pause := (candidate.due or 0) - now) > 0:
                listener.waiting(f"trying again in {pause:.0f}s: {candidate.failure}")
                await anyio.sleep(pause)
                listener.waiting("")
            outcome = await self._ask(model, request, listener)
            if isinstance(outcome, ModelReply):
                return outcome
            if outcome.overflow:
                raise ContextOverflow("E-LLM-003", f"{model.model}: {outcome.why}")
            if outcome.stale_reasoning and any(message.private for message in request.messages):
                raise ReasoningRefused("E-LLM-002", f"{model.model}: {outcome.why}")
            listener.retrying(model, outcome.why)
            candidate.failed(outcome, anyio.current_time())
        remedy = None
        if any(each.trouble and each.trouble.overloaded for each in candidates):
            remedy = "resume the job later, or raise the model's retry_for in models.yaml"
        elif any(each.trouble and each.trouble.out_of_money for each in candidates):
            remedy = "add credit or raise the cap with the provider, then resume the job"
        raise MurError("E-LLM-002", "; ".join(each.failure for each in candidates), remedy)

    async def ollama_context(self, model: Model) -> int | None:
        """The context with which Ollama has loaded the model, if it says."""
        url = urljoin(endpoint(model).rpartition("/v1/")[0] + "/", "api/ps")
        with (
            anyio.move_on_after(_LOOK_UP_SECS),
            suppress(httpx2.HTTPError, ValueError, KeyError, TypeError),
            self.client.borrowed(url) as http,
        ):
            for loaded in (await http.get(url)).json()["models"]:
                if loaded["name"] in (model.model, f"{model.model}:latest"):
                    return int(loaded["context_length"]) or None
        return None

    async def _ask(
        self, model: Model, request: ModelRequest, listener: ReplyListener
    ) -> ModelReply | Trouble:
        """Asks again at once if the refusal shows a wrong guess of ours, or that the key has been renewed."""
        entry, driver = model.model_dump_json(), self.driver if model is self.models[0] else None
        known = self.client.corrected.get(entry, model).model_copy(update={"secret": model.secret})
        if (place := (model.provider, model.base_url, model.secret)) not in self._keys:
            self._keys[place] = await check_key(model)
        outcome = await self._attempt(known, driver, key := self._keys[place], request, listener)
        if isinstance(outcome, ModelReply):
            return outcome
        better = corrected(known, outcome.why) if outcome.rejected else None
        if outcome.unauthorized:
            self._keys[place] = await check_key(model)
        if not better and self._keys[place] == key:
            return outcome
        listener.retrying(model, outcome.why)
        again = await self._attempt(better or known, driver, self._keys[place], request, listener)
        if better and isinstance(again, ModelReply) and not outcome.overflow:
            self.client.corrected[entry] = better
        return again

    async def _attempt(
        self,
        model: Model,
        driver: AskDriver | None,
        key: str | None,
        request: ModelRequest,
        listener: ReplyListener,
    ) -> ModelReply | Trouble:
        draft = (DriverDraft if driver else _DRAFTS[api_of(model)])(model, listener.text)
        inference = self.inference
        bounds, _ = silence_bounds(model, inference.first_delta_timeout_secs, inference.idle_timeout_secs)
        params = {name: value for name, value in model.params.items() if name not in BOUND_FIELDS}
        body = json.dumps(draft.body(request) if driver else params | draft.body(request)).encode()
        try:
            trouble = await (driver or self._post)(draft, body, key, bounds)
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
        full = draft.finish_reason in CONTEXT_FULL
        reply = ModelReply(message, ending, model, usage.input, usage.output, detail, context_full=full)
        if not trouble:
            return reply
        said = "was overloaded" if trouble.overloaded else f"failed ({trouble.why[:160]})"
        silence = (trouble.bound, bounds[trouble.bound]) if trouble.bound else None
        return replace(reply, detail=trouble.why, silence=silence, provider_error=said * trouble.reported)

    async def _post(self, draft: Draft, body: bytes, key: str | None, bounds: Silence) -> Trouble | None:
        url, headers = endpoint(draft.model), draft.headers(key) | {"Content-Type": "application/json"}
        with self.client.borrowed(url) as http:
            post = http.build_request("POST", url, content=body, headers=headers)
            return await exchange(partial(http.send, post, stream=True), draft, bounds, self.client.pacer)


def _is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in LOOPBACK_HOSTS
