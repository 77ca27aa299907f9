"""Reading and writing the heads of HTTP/1 messages."""

from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream

MOST_HEAD_BYTES = 64 << 10
_THIS_HOP = frozenset(b"connection keep-alive proxy-connection proxy-authorization te upgrade".split())
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))

Headers = list[tuple[bytes, bytes]]


class Reader:
    """The events of one message, as they arrive."""

    def __init__(self, stream: ByteStream, *, of_request: bool) -> None:
        self._stream = stream
        self._parser = h11.Connection(h11.SERVER if of_request else h11.CLIENT, MOST_HEAD_BYTES)
        if not of_request:
            # h11 expects a response only after a request. Which one matters to the body alone.
            self._parser.send(h11.Request(method="HEAD", target="/", headers=[("Host", "any")]))

    async def next(self) -> object:
        """Raises h11.RemoteProtocolError on anything malformed or cut short."""
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            data = b""
            with suppress(anyio.EndOfStream):
                data = await self._stream.receive(MOST_HEAD_BYTES)
            self._parser.receive_data(data)
        return event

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
        return self._parser.trailing_data[0]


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
