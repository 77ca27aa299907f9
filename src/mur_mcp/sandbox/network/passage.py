"""One request through a gateway, as whoever watches that gateway sees it."""

from collections.abc import AsyncIterator, Awaitable, Callable

import httpx2

from mur_mcp.event_loop import Inbox
from mur_mcp.sandbox.network.messages import Headers

_MOST_BODY_BYTES = 32 << 20


class Passage(httpx2.AsyncByteStream):
    """Lives on the job's event loop. The request waits until `send`; with none, the client is refused."""

    def __init__(self, method: str, path: str, orders: "Inbox[Passage | None]") -> None:
        self.method, self.path, self._orders = method, path, orders
        # What the client is told, if the request is not sent.
        self.refusal = "this request was not allowed"
        # Set by the network thread: nothing more will arrive; the client left before the reply ended.
        self.over = self.abandoned = False
        self.sent = False
        # The request's body, as far as it has been sent, up to a bound.
        self.body = bytearray()
        self._copy: Inbox[tuple[int, Headers] | bytes | Exception | None] | None = Inbox()

    async def send(self) -> httpx2.Response:
        """Lets the request go. The response is a copy of what the client gets, and fails where that does."""
        self.sent = True
        self._orders.post(self)
        head = await self._next()
        assert isinstance(head, tuple)
        return httpx2.Response(
            head[0], headers=head[1], stream=self, request=httpx2.Request(self.method, "/")
        )

    def cut(self) -> None:
        """Breaks off both sides."""
        self._orders.post(None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(part := await self._next(), bytes):
            yield part

    def uploaded(self, part: bytes | bytearray) -> None:
        """For the network thread."""
        if self._copy and len(self.body) < _MOST_BODY_BYTES:
            self.body += part

    def arrived(self, part: tuple[int, Headers] | bytes | Exception | None) -> None:
        """For the network thread: the head, a part of the body, a failure, or None at the end."""
        if (copy := self._copy) and not self.over:
            copy.post(part)
        self.over |= part is None or isinstance(part, Exception)

    def release(self) -> None:
        """The watcher has returned, so nothing more is copied."""
        self._copy = None
        if not self.sent:
            self._orders.post(self)

    async def _next(self) -> tuple[int, Headers] | bytes | None:
        assert self._copy
        if isinstance(part := await self._copy.get(), Exception):
            raise part
        return part


Watch = Callable[[Passage], Awaitable[None]]
