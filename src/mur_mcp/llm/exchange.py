"""One request to one model, and whatever came of it."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import httpx2

from mur_mcp.llm.draft import MOST_CHARS, Draft, StreamError
from mur_mcp.llm.silence import Silence, SilenceWatch

# After the finish reason only the usage is still to come.
_USAGE_SECS = 2
_FEW_STREAMS, _REST_SECS_PER_STREAM, _BUFFERED_SECS = 32, 0.001, 0.0005
_ERROR_BYTES = 4096
_OVERFLOW = re.compile(
    r"prompt is too long|context.(length|window|size)|too many (input )?tokens|input is too long|"
    r"exceeds the maximum number of tokens",
    re.IGNORECASE,
)
# What an event of an unexpected shape raises on its way into a draft.
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Trouble:
    why: str
    retry: bool = True
    retry_after: float | None = None
    overflow: bool = False
    # The variable of the silence bound that bit.
    bound: str | None = None


class _Watched(httpx2.AsyncByteStream):
    """Notes every byte, since the SSE parser hides the comments that some servers ping with.

    Waking for a chunk costs more than parsing it. So among many streams, one that has caught up rests a
    little, and then reads several chunks at once.
    """

    _reading = 0

    def __init__(self, stream: httpx2.AsyncByteStream, watch: SilenceWatch) -> None:
        self._stream, self._watch = stream, watch
        _Watched._reading += 1

    async def __aiter__(self) -> AsyncIterator[bytes]:
        asked = time.monotonic()
        async for chunk in self._stream:
            had_to_wait = time.monotonic() - asked > _BUFFERED_SECS
            self._watch.heard()
            yield chunk
            if had_to_wait and _Watched._reading > _FEW_STREAMS:
                await asyncio.sleep(min(_Watched._reading * _REST_SECS_PER_STREAM, self._watch.shortest / 4))
            asked = time.monotonic()

    async def aclose(self) -> None:
        _Watched._reading -= 1
        await self._stream.aclose()


async def exchange(
    http: httpx2.AsyncClient, request: httpx2.Request, draft: Draft, bounds: Silence
) -> Trouble | None:
    """Fills in `draft`. Returns what went wrong, unless a finish reason arrived."""
    watch, trouble = SilenceWatch(bounds), None
    try:
        if draft.model.stream:
            async with watch:
                trouble = await _receive(http, request, draft, watch)
        else:
            trouble = await _receive(http, request, draft, watch)
    except TimeoutError:
        trouble = Trouble(
            f"it sent nothing for {bounds.get(watch.bitten or '', 0):g}s ({watch.bitten})", bound=watch.bitten
        )
    except httpx2.HTTPError as error:
        # A kept-alive connection that the server had just closed; nothing is wrong with the server.
        stale = isinstance(error, httpx2.RemoteProtocolError) and "without sending a response" in str(error)
        trouble = Trouble(f"{type(error).__name__}: {error}", retry_after=0 if stale else None)
    except StreamError as error:
        overflow = bool(_OVERFLOW.search(str(error))) and "rate" not in str(error).lower()
        trouble = Trouble(f"it reported {error}", overflow=overflow)
    except _MALFORMED as error:
        trouble = Trouble(f"its reply was cut or malformed ({type(error).__name__})")
    if draft.finish_reason in draft.ENDINGS:
        return None
    return trouble or Trouble(f"it closed the stream with finish reason {draft.finish_reason or 'missing'}")


async def _receive(
    http: httpx2.AsyncClient, request: httpx2.Request, draft: Draft, watch: SilenceWatch
) -> Trouble | None:
    response = await http.send(request, stream=True)
    try:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Watched(response.stream, watch)
        if not response.is_success:
            return _refusal(response, (await _read(response, _ERROR_BYTES)).decode(errors="replace"))
        if response.headers.get("content-type", "").startswith("text/event-stream"):
            await _stream(response, draft, watch)
        else:
            draft.feed_whole(json.loads(await _read(response, MOST_CHARS)))
        return None
    finally:
        await response.aclose()


async def _stream(response: httpx2.Response, draft: Draft, watch: SilenceWatch) -> None:
    async for event in httpx2.EventSource(response, max_event_size=MOST_CHARS):
        if event.data == "[DONE]":
            return
        before = draft.chars
        if event.data:
            draft.feed(json.loads(event.data))
        if draft.closed:
            return
        if draft.chars > MOST_CHARS:
            raise StreamError(f"more than {MOST_CHARS} characters")
        if draft.model.stream and draft.chars > before:
            watch.progressed()
        if draft.model.stream and draft.finish_reason:
            watch.finish_within(_USAGE_SECS)


async def _read(response: httpx2.Response, most: int) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > most:
            break
    return bytes(body)


def _refusal(response: httpx2.Response, body: str) -> Trouble:
    status, told = response.status_code, response.headers.get("x-should-retry")
    retry = told == "true" if told else status in (408, 409, 429) or status >= 500
    overflow = status != 429 and bool(_OVERFLOW.search(body))
    return Trouble(f"HTTP {status}: {body}", retry, _retry_after(response.headers), overflow)


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
