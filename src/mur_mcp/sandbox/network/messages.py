"""Reading and writing the heads of HTTP/1 messages."""

from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream

from mur_mcp.sandbox.network.streams import MOST_CONNECTIONS

HEAD_SECS = 60
MOST_HEAD_BYTES = 64 << 10
_LINGER_SECS = 1
_THIS_HOP = frozenset(b"connection keep-alive proxy-connection proxy-authorization te upgrade".split())
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))

Headers = list[tuple[bytes, bytes]]


class Refused(Exception):
    """A request that goes no further, with the status and the text that its client gets."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Reader:
    """The events of one message, as they arrive."""

    def __init__(self, stream: ByteStream, role: type[h11.SERVER | h11.CLIENT] = h11.SERVER) -> None:
        self._stream, self.parser = stream, h11.Connection(role, MOST_HEAD_BYTES)

    @classmethod
    def of_head(cls, stream: ByteStream) -> "Reader":
        """For the head of a response to a request that it did not see."""
        reader = cls(stream, h11.CLIENT)
        # h11 expects a response only after a request. Which one matters to the body alone.
        reader.parser.send(h11.Request(method="HEAD", target="/", headers=[("Host", "any")]))
        return reader

    def framed(self, event: h11.Event) -> bytes:
        """The bytes of an event that goes the other way."""
        return self.parser.send(event) or b""

    async def next(self) -> object:
        """Raises h11.RemoteProtocolError on anything malformed or cut short."""
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            data = b""
            with suppress(anyio.EndOfStream):
                data = await self._stream.receive(MOST_HEAD_BYTES)
            self.parser.receive_data(data)
        return event

    async def request(self) -> h11.Request | None:
        """None if the client sent none. Raises Refused."""
        try:
            with anyio.fail_after(HEAD_SECS):
                event = await self.next()
        except h11.RemoteProtocolError as error:
            raise Refused(
                error.error_status_hint, "the request is malformed, or its head is too long"
            ) from None
        return event if isinstance(event, h11.Request) else None

    async def body_so_far(self) -> tuple[bytes, bool]:
        """Waits for more of the body. Returns all that has arrived, and whether that is its end."""
        parts, event = [], await self.next()
        while isinstance(event, h11.Data):
            parts.append(event.data)
            try:
                event = self.parser.next_event()
            except h11.RemoteProtocolError:  # the next call raises it again
                break
        return b"".join(parts), isinstance(event, h11.EndOfMessage)

    async def response(self) -> h11.Response | h11.InformationalResponse:
        try:
            event = await self.next()
        except h11.RemoteProtocolError:
            event = None
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            raise OSError("it sent no HTTP response")
        return event

    @property
    def unread(self) -> bytes:
        return self.parser.trailing_data[0]


def head(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """h11 would write every message as HTTP/1.1, and an HTTP/1.0 client cannot read the answer to that."""
    return b"\r\n".join([first_line, *(b"%s: %s" % header for header in headers), b"", b""])


def passed_on(message: h11.Request | h11.Response | h11.InformationalResponse, *dropped: bytes) -> Headers:
    """Its headers, less those that are meant for the proxy alone."""
    named = {
        word.strip().lower()
        for name, value in message.headers
        if name == b"connection"
        for word in value.split(b",")
    }
    gone = {*_THIS_HOP, *(named - _FRAMING), *dropped}
    # With both, the next reader might find the end of the body elsewhere than h11 did.
    if is_chunked(message):
        gone.add(b"content-length")
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in gone]


def is_chunked(message: h11.Request | h11.Response | h11.InformationalResponse) -> bool:
    return any(name == b"transfer-encoding" for name, _ in message.headers)


def own_answer(status: int, text: str) -> bytes:
    """The text is in the status line too, which is all that many clients show of a refused tunnel."""
    said = f"mur-mcp proxy: {text}".encode("unicode_escape")
    headers = [(b"Content-Type", b"text/plain"), (b"Content-Length", b"%d" % (len(said) + 1))]
    headers += [(b"Retry-After", b"1")] if status == 503 else []
    line = b"HTTP/1.1 %d %s (%s)" % (status, HTTPStatus(status).phrase.encode(), said)
    return head(line, [*headers, (b"Connection", b"close")]) + said + b"\n"


BUSY = own_answer(503, f"too many connections; a job may have {MOST_CONNECTIONS} at once")


async def refuse(client: ByteStream, refused: Refused) -> None:
    await client.send(own_answer(refused.status, str(refused)))
    await linger(client)


async def linger(client: ByteStream) -> None:
    """Closing with input unread would reset the connection, and lose the answer."""
    await client.send_eof()
    with anyio.move_on_after(_LINGER_SECS):
        async for _ in client:
            pass
