"""The only way out for a job whose network is a list of hosts.

A connection to it carries a tunnel, or one plain HTTP request. Nothing that follows a plain request is passed
on, so no second one can travel unchecked behind it.
"""

import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import h11
from anyio.abc import ByteStream

from mur_mcp.config import hosts
from mur_mcp.sandbox.network.messages import (
    BUSY,
    Reader,
    Refused,
    head,
    is_chunked,
    own_answer,
    passed_on,
    refuse,
)
from mur_mcp.sandbox.network.routes import Router, Target, Way
from mur_mcp.sandbox.network.streams import BROKEN, TcpStream, both_ways, copy, offer, serve

if TYPE_CHECKING:
    from mur_mcp.sandbox.network.gateway import Gateway

_HOST = r"(?:\[(?P<address>[^\]]*:[^\]]*)\]|(?P<name>[^\[\]:/?#@]+))"
_TUNNEL = re.compile(_HOST + r":(?P<port>\d{1,5})")
_URL = re.compile(rf"(?i:http)://(?:[^/?#@]*@)?{_HOST}(?::(?P<port>\d{{1,5}}))?(?P<path>[/?][^#]*)?(?:#.*)?")
_CLOSE = (b"Connection", b"close")
_TUNNEL_OPEN = b"HTTP/1.1 200 Connection established\r\n\r\n"


async def serve_proxy(
    listener: socket.socket,
    router: Router,
    accepts: Callable[[socket.socket], bool] | None = None,
    gateways: Mapping[int, "Gateway"] | None = None,
) -> None:
    """Runs until cancelled, then closes the listener. `accepts` says whether a client is this job's.

    Where the list names 127.0.0.1, clients bring their requests for the job's `gateways`, by port, here too.
    """

    async def handle(client: TcpStream) -> None:
        if accepts and not accepts(client.socket):
            return
        reader = Reader(client)
        try:
            if not (request := await reader.request()):
                return
            target, path = _target(request)
            if target.host == "127.0.0.1" and gateways and target.port in gateways:
                await _hand_over(client, reader, request, path, gateways[target.port])
                return
            way = await router.reach(target)
        except Refused as refused:
            await refuse(client, refused)
            return
        with way.socket:
            if target.scheme == "https":
                await client.send(_TUNNEL_OPEN)
                up = partial(copy, client, way.stream, reader.unread)
                await both_ways(client, up, partial(copy, way.stream, client, way.early))
            else:
                up = partial(
                    _pass_request,
                    client,
                    reader,
                    request,
                    _request_head(request, target, path, way),
                    way.stream,
                )
                await both_ways(client, up, partial(_pass_response, way.stream, client, target))

    await serve(listener, handle, BUSY)


async def _hand_over(
    client: TcpStream, reader: Reader, request: h11.Request, path: bytes, gateway: "Gateway"
) -> None:
    if request.method == b"CONNECT":
        await client.send(_TUNNEL_OPEN)
        inner = Reader(client)
        if reader.unread:
            inner.parser.receive_data(reader.unread)
        await gateway.carry(client, inner)
    else:
        headers, version = request.headers.raw_items(), request.http_version
        await gateway.carry(
            client,
            reader,
            h11.Request(method=request.method, target=path, headers=headers, http_version=version),
        )


def _request_head(request: h11.Request, target: Target, path: bytes, way: Way) -> bytes:
    # The URL was checked, so it replaces whatever Host the client sent.
    host = target.host_header.encode()
    headers = [(b"Host", host), *passed_on(request, b"host"), _CLOSE]
    if way.proxy_login is not None:
        path, headers = b"http://" + host + path, headers + way.proxy_login
    return head(b"%s %s HTTP/%s" % (request.method, path, request.http_version), headers)


async def _pass_request(
    client: TcpStream, reader: Reader, request: h11.Request, first: bytes, server: ByteStream
) -> None:
    chunked, listening = is_chunked(request), await offer(server, first)
    try:
        while listening and isinstance(event := await reader.next(), h11.Data):
            data = bytes(event.data)
            listening = await offer(server, b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)
    except h11.RemoteProtocolError:
        raise OSError("the request's body is malformed") from None
    if listening and chunked:
        await offer(server, b"0\r\n\r\n")
    async for _ in client:
        pass
    with suppress(*BROKEN):
        await server.send_eof()


async def _pass_response(server: ByteStream, client: TcpStream, target: Target) -> None:
    reader = Reader.of_head(server)
    try:
        while isinstance(response := await reader.response(), h11.InformationalResponse):
            await client.send(head(_status_line(response), passed_on(response)))
    except BROKEN as error:
        await client.send(own_answer(502, f"no answer from {target}: {error}"))
        await client.send_eof()
        return
    # The body goes as it is, and ends when the server closes.
    await client.send(head(_status_line(response), [*passed_on(response), _CLOSE]))
    await copy(server, client, reader.unread)


def _target(request: h11.Request) -> tuple[Target, bytes]:
    """With the path of a plain request. Raises Refused."""
    tunnel = request.method == b"CONNECT"
    found = (_TUNNEL if tunnel else _URL).fullmatch(request.target.decode())
    if not found or not 0 < (port := int(found["port"] or 80)) < 1 << 16:
        raise Refused(400, "ask for CONNECT host:port, or for a whole http:// URL")
    try:
        target = Target(
            "https" if tunnel else "http", hosts.canonical(found["address"] or found["name"]), port
        )
    except ValueError as error:
        raise Refused(400, str(error)) from None
    return target, b"/" + (found.groupdict().get("path") or "").removeprefix("/").encode()


def _status_line(response: h11.Response | h11.InformationalResponse) -> bytes:
    return b"HTTP/%s %d %s" % (response.http_version, response.status_code, response.reason)
