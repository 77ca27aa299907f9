"""One request to one model, and whatever came of it."""

import json

import anyio
import httpx2

from mur_mcp.errors import first_error
from mur_mcp.models.batches import Batches, Pacer
from mur_mcp.models.draft import MOST_CHARS, Draft, StreamError
from mur_mcp.models.silence import Silence, SilenceWatch
from mur_mcp.models.trouble import Trouble

_ERROR_BYTES = 4096
# What an event of an unexpected shape raises on its way into a draft.
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


async def exchange(
    http: httpx2.AsyncClient,
    request: httpx2.Request,
    draft: Draft,
    bounds: Silence,
    pacer: Pacer,
) -> Trouble | None:
    """Fills in `draft`. Returns what went wrong, unless a finish reason arrived."""
    watch, trouble = SilenceWatch(bounds), None
    try:
        with watch.scope if draft.model.stream else anyio.CancelScope() as scope:
            trouble = await _receive(http, request, draft, watch, pacer)
        if scope.cancelled_caught:
            trouble = Trouble(
                f"it sent nothing for {bounds[watch.bitten]:g}s ({watch.bitten})", bound=watch.bitten
            )
    except httpx2.HTTPError as error:
        # A kept-alive connection that the server had just closed; nothing is wrong with the server.
        stale = isinstance(error, httpx2.RemoteProtocolError) and "without sending a response" in str(error)
        trouble = Trouble(f"{type(error).__name__}: {error}", retry_after=0 if stale else None)
    except StreamError as error:
        trouble = Trouble.in_stream(str(error))
    except _MALFORMED as error:
        trouble = Trouble(f"its reply was cut or malformed ({type(error).__name__})")
    finally:
        draft.show()
    if draft.finish_reason in draft.ENDINGS:
        return None
    return trouble or Trouble(f"it closed the stream with finish reason {draft.finish_reason or 'missing'}")


async def _receive(
    http: httpx2.AsyncClient,
    request: httpx2.Request,
    draft: Draft,
    watch: SilenceWatch,
    pacer: Pacer,
) -> Trouble | None:
    try:
        response = await http.send(request, stream=True)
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
    if response.headers.get("content-type", "").startswith("text/event-stream"):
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
