"""One request to one model: reading its reply into a draft, within the silence bounds, and what went wrong.

There is no bound on how long a stream may go on, only on how long it may say nothing.
"""

import json
import math
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import ClassVar

import anyio
import httpx2

from mur_mcp.config.models import Model
from mur_mcp.config.units import parse_duration
from mur_mcp.errors import first_error, quoted
from mur_mcp.models.draft import MOST_CHARS, Draft, StreamError
from mur_mcp.models.messages import Ending

_OVERFLOW = re.compile(
    r"prompt is too long|context.(length|window|size|limit)|too many (input )?tokens|input is too long|"
    r"exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_OVERLOAD = re.compile(r'overloaded|rate.limit|at capacity|"code": "?(429|50[23]|529)\b', re.IGNORECASE)
_OUT_OF_MONEY = re.compile(
    r"insufficient_quota|credit balance|spend(ing)?.(limit|cap)|billing_hard_limit|API usage limits",
    re.IGNORECASE,
)
_STALE_REASONING = re.compile(r"signature. in .thinking|invalid_encrypted_content", re.IGNORECASE)


@dataclass(frozen=True)
class Trouble:
    """What went wrong with one request."""

    why: str
    retry: bool = True
    retry_after: float | None = None
    # The provider is there but has no room, which minutes of waiting may cure.
    overloaded: bool = False
    overflow: bool = False
    # It was the request itself that the provider refused.
    rejected: bool = False
    # The account has no credit, or is at its spending cap. No wait cures that.
    out_of_money: bool = False
    # The key was not accepted.
    unauthorized: bool = False
    # The provider broke off its own stream with an error.
    reported: bool = False
    # The variable of the silence bound that bit.
    bound: str | None = None

    @property
    def stale_reasoning(self) -> bool:
        return self.rejected and bool(_STALE_REASONING.search(self.why))

    @classmethod
    def in_stream(cls, error: str) -> "Trouble":
        if _OUT_OF_MONEY.search(error):
            return cls(f"it reported {error}", retry=False, out_of_money=True, reported=True)
        overloaded = bool(_OVERLOAD.search(error))
        overflow = not overloaded and bool(_OVERFLOW.search(error))
        return cls(f"it reported {error}", overloaded=overloaded, overflow=overflow, reported=True)

    @classmethod
    def of_status(cls, response: httpx2.Response, body: str, *, hosted: bool) -> "Trouble":
        status, told = response.status_code, response.headers.get("x-should-retry")
        if status < 500 and _OUT_OF_MONEY.search(body):
            return cls(f"HTTP {status}: {body}", retry=False, out_of_money=True)
        retry = told == "true" if told else status in (408, 409, 429) or status >= 500
        # A local server's 500 is about the request, and would come again.
        busy = status in (429, 502, 503, 504, 529) or (status >= 500 and hosted)
        return cls(
            f"HTTP {status}: {body}",
            retry,
            _retry_after(response.headers),
            overloaded=retry and busy,
            overflow=status != 429 and bool(_OVERFLOW.search(body)),
            rejected=status in (400, 422),
            unauthorized=status == 401,
        )


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


FIRST_DELTA, IDLE = "MUR_LLM_FIRST_DELTA_TIMEOUT_SECS", "MUR_LLM_IDLE_TIMEOUT_SECS"
_FIRST_DELTA_SECS, _IDLE_SECS = 300, 120
# Ollama says nothing for minutes while it builds a tool call.
_LOCAL_IDLE_SECS = 300

# Seconds, by the variable that sets each bound.
Silence = dict[str, float]
Send = Callable[[], Awaitable[httpx2.Response]]


def silence_bounds(model: Model, first_delta: object, idle: object) -> tuple[Silence, list[str]]:
    """The capsule's values beat the environment's. Returns warnings for those that were refused."""
    bounds: Silence = {
        FIRST_DELTA: _FIRST_DELTA_SECS,
        IDLE: _LOCAL_IDLE_SECS if model.billed_as == "local" else _IDLE_SECS,
    }
    warnings = []
    for variable, declared in ((FIRST_DELTA, first_delta), (IDLE, idle)):
        key = f"inference.{variable.removeprefix('MUR_LLM_').lower()}"
        for name, value in ((variable, os.environ.get(variable)), (key, declared)):
            try:
                bounds[variable] = bounds[variable] if value is None else parse_duration(value)
            except ValueError:
                what = f"{name}={quoted(value)} is not a number of seconds above zero"
                warnings.append(f"warning: {what} — keeping {bounds[variable]:g}s")
    return bounds, warnings


class SilenceWatch:
    """Keeps the deadline of `scope` at the moment when a stream will have been quiet for too long."""

    def __init__(self, bounds: Silence) -> None:
        self._bounds, self._longer = bounds, max(bounds, key=bounds.__getitem__)
        self.shortest = min(bounds.values())
        self._current = FIRST_DELTA
        self._progress = self._heard = anyio.current_time()
        self._finish_by = math.inf
        self.scope = anyio.CancelScope(deadline=self._heard + bounds[FIRST_DELTA])

    def heard(self, *, progressed: bool) -> None:
        """Takes note of any bytes, a ping included."""
        self._heard = anyio.current_time()
        if progressed:
            self._progress, self._current, self._finish_by = self._heard, IDLE, math.inf
        self._set_deadline()

    def finish_within(self, seconds: float) -> None:
        self._finish_by = min(self._finish_by, self._heard + seconds)
        self._set_deadline()

    @property
    def bitten(self) -> str:
        """The variable of the bound that runs out first."""
        same = self._bounds[self._longer] == self._bounds[self._current]
        return self._current if self._quiet_at <= self._stalled_at or same else self._longer

    @property
    def _quiet_at(self) -> float:
        return self._heard + self._bounds[self._current]

    @property
    def _stalled_at(self) -> float:
        """Pings show a live socket, not progress, so they stretch a wait only to the longer bound."""
        return self._progress + self._bounds[self._longer]

    def _set_deadline(self) -> None:
        # Each move costs a timer, so the deadline may be up to 2% late.
        due, slack = min(self._quiet_at, self._stalled_at, self._finish_by), self.shortest / 50
        if due == self._finish_by:
            self.scope.deadline = due
        elif not due <= self.scope.deadline <= due + slack:
            self.scope.deadline = due + slack


# After the finish reason only the usage is still to come.
_USAGE_SECS = 2
_FEW_STREAMS, _REST_SECS_PER_STREAM = 32, 0.0005
_STREAMS_PER_PASS, _CHUNKS_PER_TURN = 2, 64


class Pacer:
    """Among many streams, each waits a little between reads, so that the next read brings more."""

    def __init__(self) -> None:
        self.streams = 0
        self._turn = anyio.Semaphore(_STREAMS_PER_PASS, fast_acquire=True)

    async def rest(self, longest: float) -> None:
        if self.streams > _FEW_STREAMS:
            await anyio.sleep(min(self.streams * _REST_SECS_PER_STREAM, longest))
            await self.next_turn()

    async def next_turn(self) -> None:
        """Lets only a few streams go on in each pass of the event loop, so that status calls stay quick."""
        async with self._turn:
            await anyio.lowlevel.checkpoint()


class Batches(httpx2.AsyncByteStream):
    """A response in batches, since parsing each chunk by itself would fill a core at 500 streams.

    `fill` must run beside its reader.
    It tells the watch of every byte, since the SSE parser hides the comments that some servers ping with.
    """

    def __init__(
        self, stream: httpx2.AsyncByteStream, draft: Draft, watch: SilenceWatch, pacer: Pacer
    ) -> None:
        self._stream, self._draft, self._watch, self._pacer = stream, draft, watch, pacer
        self._chunks: list[bytes] = []
        self._arrived = anyio.Event()
        self._ended = False
        self._failure: Exception | None = None

    async def fill(self) -> None:
        self._pacer.streams += 1
        behind = False
        try:
            async for chunk in self._stream:
                if not self._chunks:
                    if self._draft.chars and not (self._draft.finish_reason or behind):
                        self._watch.heard(progressed=False)
                        await self._pacer.rest(self._watch.shortest / 8)
                    self._arrived.set()
                self._chunks.append(chunk)
                if behind := len(self._chunks) >= _CHUNKS_PER_TURN:
                    await self._pacer.next_turn()
        except Exception as error:
            self._failure = error
        finally:
            self._pacer.streams -= 1
        self._ended = True
        self._arrived.set()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        draft = self._draft
        while self._chunks or not self._ended:
            await self._arrived.wait()
            batch, before = b"".join(self._chunks), draft.chars
            self._chunks, self._arrived = [], anyio.Event()
            yield batch
            draft.show()
            self._watch.heard(progressed=draft.chars > before)
            if draft.finish_reason:
                self._watch.finish_within(_USAGE_SECS)
        if self._failure:
            raise self._failure


_ERROR_BYTES = 4096
# What an event of an unexpected shape raises on its way into a draft.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class OpaqueDraft(Draft):
    """A response in a format that we cannot read. Any byte is progress, and it is whole if HTTP says so."""

    ENDINGS: ClassVar[dict[str, Ending]] = {"ended": "end_turn"}


async def exchange(send: Send, draft: Draft, bounds: Silence, pacer: Pacer | None = None) -> Trouble | None:
    """Fills in `draft`. Returns what went wrong, unless a finish reason arrived."""
    watch, trouble = SilenceWatch(bounds), None
    try:
        with watch.scope if draft.model.stream else anyio.CancelScope() as scope:
            trouble = await _receive(send, draft, watch, pacer or Pacer())
        if scope.cancelled_caught:
            bound = watch.bitten
            trouble = Trouble(f"it sent nothing for {bounds[bound]:g}s ({bound})", bound=bound)
    except httpx2.HTTPError as error:
        # A kept-alive connection that the server had just closed; nothing is wrong with the server.
        stale = isinstance(error, httpx2.RemoteProtocolError) and "without sending a response" in str(error)
        trouble = Trouble(f"{type(error).__name__}: {error}", retry_after=0 if stale else None)
    except StreamError as error:
        trouble = Trouble.in_stream(str(error))
    except MALFORMED as error:
        trouble = Trouble(f"its reply was cut or malformed ({type(error).__name__})")
    finally:
        draft.show()
    if draft.finish_reason in draft.ENDINGS:
        return None
    return trouble or Trouble(f"it closed the stream with finish reason {draft.finish_reason or 'missing'}")


async def _receive(send: Send, draft: Draft, watch: SilenceWatch, pacer: Pacer) -> Trouble | None:
    try:
        response = await send()
    except Exception as error:
        # httpx lets the SOCKS library's own errors through.
        if type(error).__module__.startswith("socksio"):
            raise httpx2.ProxyError(f"the SOCKS proxy did not answer as one: {error}") from None
        raise
    stream = response.stream
    assert isinstance(stream, httpx2.AsyncByteStream)
    response.stream = batches = Batches(stream, draft, watch, pacer)
    try:
        with first_error():
            async with anyio.create_task_group() as reading:
                reading.start_soon(batches.fill)
                trouble = await _take(response, draft)
                reading.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await stream.aclose()
    return trouble


async def _take(response: httpx2.Response, draft: Draft) -> Trouble | None:
    if not response.is_success:
        body = (await _read(response, _ERROR_BYTES)).decode(errors="replace")
        return Trouble.of_status(response, body, hosted=draft.model.billed_as != "local")
    if isinstance(draft, OpaqueDraft):
        async for chunk in response.aiter_raw():
            draft.chars += len(chunk)
        draft.finish_reason = "ended"
    # ChatGPT's back end streams without saying so.
    elif response.headers.get("content-type", "text/event-stream").startswith("text/event-stream"):
        await _stream(response, draft)
    else:
        draft.feed_whole(json.loads(await _read(response, MOST_CHARS)))
    return None


async def _stream(response: httpx2.Response, draft: Draft) -> None:
    async for event in httpx2.EventSource(response, max_event_size=MOST_CHARS):
        if event.data == "[DONE]":
            return
        if event.data:
            draft.feed(json.loads(event.data))
        if draft.closed:
            return
        if draft.chars > MOST_CHARS:
            raise StreamError(f"more than {MOST_CHARS} characters")


async def _read(response: httpx2.Response, most: int) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > most:
            break
    return bytes(body)
