"""Opens the ways across the edge of a job's network: the proxy and gateways out, published ports in."""

import os
import socket
import threading
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
from anyio.lowlevel import current_token

from mur_mcp.config.secrets import Secret
from mur_mcp.errors import MurError, first_error
from mur_mcp.event_loop import Inbox
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.network.gateway import Gateway, origin_of
from mur_mcp.sandbox.network.peers import comes_from
from mur_mcp.sandbox.network.proxy import serve_proxy
from mur_mcp.sandbox.network.routes import Router, Target
from mur_mcp.sandbox.network.scrubbing import stand_in
from mur_mcp.sandbox.network.streams import TcpStream, both_ways, connect, copy, serve
from mur_mcp.sandbox.network.variables import without_proxy

# Runs a service in the background until the job ends.
Background = Callable[[Callable[[], Awaitable[object]]], None]

MOST_ORIGINS = 64
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


class Edge:
    """The proxy and the gateways of one sandbox's processes. They end with the job."""

    def __init__(
        self, confinement: Confinement, background: Background, members: Callable[[], Collection[int]]
    ) -> None:
        self._confinement, self._background, self._members = confinement, background, members
        self._gateways: dict[int, Gateway] = {}
        self._proxied = False

    async def start_proxy(
        self, allow: Sequence[str], on_denied: Callable[[str], None], *, shared: bool
    ) -> int | None:
        """Returns its port, if the job can reach one. On a `shared` loopback it serves only this job."""
        if not (listener := await self._confinement.listener()):
            return None
        router, self._proxied = Router(allow, on_denied=on_denied), True
        self._background(
            partial(serve_proxy, listener, router, self._is_ours if shared else None, self._gateways)
        )
        return int(listener.getsockname()[1])

    async def open(self, gateway: Gateway) -> str:
        """Returns the URL that stands for the gateway's origin."""
        if not (listener := await self._confinement.listener()):
            what = (
                "this job has no network at all here, so it cannot reach the gateway that holds its secrets"
            )
            raise MurError("E-CAP-003", what, 'set capabilities.network.allow: ["*"]')
        self._gateways[port := listener.getsockname()[1]] = gateway
        self._background(partial(gateway.serve, listener, self._is_ours))
        return f"http://127.0.0.1:{port}"

    async def open_secrets(self, secrets: Sequence[Secret]) -> dict[str, str]:
        """Returns the job's variables for them."""
        variables, gateways = await stand_ins(secrets)
        addresses = {gateway.origin: await self.open(gateway) for gateway in gateways}
        return variables | {
            each.url_env: addresses[origin_of(each.url)] + urlsplit(each.url).path for each in secrets
        }

    def adjusted(self, variables: Mapping[str, str]) -> dict[str, str]:
        """A process's variables. The user's own proxy could not reach a gateway, so it must not be asked."""
        return without_proxy(variables) if self._gateways and not self._proxied else dict(variables)

    def _is_ours(self, client: socket.socket) -> bool:
        return comes_from(client, self._members())


async def stand_ins(secrets: Iterable[Secret]) -> tuple[dict[str, str], list[Gateway]]:
    """Reads the secrets. Returns a component's variables for them, and a gateway for each origin."""
    variables: dict[str, str] = {}
    gateways: dict[Target, Gateway] = {}
    for secret in secrets:
        variables |= {secret.env: stand_in(), secret.url_env: secret.url}
        gateway = gateways.setdefault(origin_of(secret.url), Gateway(secret.url))
        gateway.secrets = {**gateway.secrets, variables[secret.env]: await secret.read()}
    return variables, list(gateways.values())


class ComponentNetwork:
    """The ways out for WebAssembly guests, whose requests leave from the server's own process."""

    def __init__(self, router: Router, gateways: Iterable[Gateway]) -> None:
        self._router, self._granted = router, {gateway.origin: gateway for gateway in gateways}
        self._listeners: dict[Target, socket.socket] = {}
        self._unserved, self._lock = Inbox[tuple[Gateway, socket.socket]](), threading.Lock()
        self._ended = False

    def address(self, scheme: str, authority: str) -> str:
        """The `host:port` that stands for an origin, over plain HTTP. For any thread. Raises ValueError."""
        origin = origin_of(url := f"{scheme}://{authority}")
        with self._lock:
            if self._ended or (origin not in self._listeners and len(self._listeners) >= MOST_ORIGINS):
                raise ValueError(f"a component may ask for {MOST_ORIGINS} origins, while its job lasts")
            if origin not in self._listeners:
                self._listeners[origin] = listener = socket.create_server(("127.0.0.1", 0))
                self._unserved.post(
                    (self._granted.get(origin) or Gateway(url, router=self._router), listener)
                )
            return f"127.0.0.1:{self._listeners[origin].getsockname()[1]}"

    async def serve(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                while True:
                    gateway, listener = await self._unserved.get()
                    tasks.start_soon(gateway.serve, listener.dup(), partial(comes_from, pids=[os.getpid()]))
        finally:
            with self._lock:
                self._ended = True
            for listener in self._listeners.values():
                listener.close()


@asynccontextmanager
async def component_network(
    allow: Sequence[str], on_denied: Callable[[str], None], gateways: Iterable[Gateway] = ()
) -> AsyncIterator[ComponentNetwork]:
    """The origin of each of `gateways` is reached whatever `allow` says."""
    network = ComponentNetwork(Router(allow, on_denied=on_denied), gateways)
    with first_error():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(network.serve)
            yield network
            tasks.cancel_scope.cancel()


async def publish(
    confinement: Confinement, port: int, background: Background, host_port: int = 0
) -> str | None:
    """A URL on the host's loopback for a port on the job's own. None if the job has the host's.

    It is at `host_port`, if that is given and free.
    """
    if not (sample := await confinement.private_socket(socket.AF_INET)):
        return None
    sample.close()
    try:
        listener = socket.create_server(("127.0.0.1", host_port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    background(partial(relay, listener, partial(_dial_inward, confinement, port)))
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def forward(confinement: Confinement, port: int, host_port: int, background: Background) -> None:
    """Makes a port on the job's own loopback lead to one on the host's. Raises OSError if it is taken.

    Jobs that share the loopback may each do so, and any of their listeners may take another's connection.
    """

    async def carry(client: TcpStream) -> None:
        await _join(client, await connect(list(_LOOPBACKS.values()), host_port))

    for family, address in _LOOPBACKS.items():
        try:
            with ExitStack() as unless_listening:
                if not (listener := await confinement.private_socket(family)):
                    return
                unless_listening.enter_context(listener).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                listener.bind((address, port))
                listener.listen(socket.SOMAXCONN)
                unless_listening.pop_all()
        except OSError:
            if family == socket.AF_INET:  # a machine may have no IPv6
                raise
        else:
            background(partial(serve, listener, carry, lasting=True))


async def _dial_inward(confinement: Confinement, port: int) -> TcpStream:
    """A server on `localhost` may have taken either address."""
    for family, address in _LOOPBACKS.items():
        with suppress(OSError):
            return await connect([address], port, await confinement.private_socket(family))
    raise ConnectionRefusedError(f"nothing listens on the job's port {port}")


async def relay(listener: socket.socket, dial: Callable[[], Coroutine[None, None, TcpStream]]) -> None:
    """Runs until cancelled, then closes the listener. `dial` runs in the caller's event loop."""
    dial_from_thread = partial(anyio.from_thread.run, dial, token=current_token())

    async def carry(client: TcpStream) -> None:
        await _join(client, await anyio.to_thread.run_sync(dial_from_thread))

    await serve(listener, carry)


async def _join(client: TcpStream, service: TcpStream) -> None:
    async with service:
        await both_ways(client, partial(copy, client, service), partial(copy, service, client))
