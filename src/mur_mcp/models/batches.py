"""Reading a response in batches, since waking and parsing for each chunk would fill a core."""

from collections.abc import AsyncIterator

import anyio
import httpx2

from mur_mcp.models.draft import Draft
from mur_mcp.models.silence import SilenceWatch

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
        """A few get one in each pass of the event loop, so a status call never waits behind them all."""
        async with self._turn:
            await anyio.lowlevel.checkpoint()


class Batches(httpx2.AsyncByteStream):
    """Yields what one read brought in few pieces. `fill` must run beside its reader.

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
