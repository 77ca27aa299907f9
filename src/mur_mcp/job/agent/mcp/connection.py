"""One connection to one MCP server. Whatever the server does, it ends as a reason and not as an exception."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from mur_mcp.config.mcp_servers import McpServer
from mur_mcp.errors import MurError, unwrapped
from mur_mcp.job.agent.masking import MaskedLog
from mur_mcp.job.agent.mcp.transports import Allowance, Streams, in_sandbox, over_http
from mur_mcp.job.session import Session

T = TypeVar("T")


class Lost(Exception):
    """The connection is over. Its text says what the server did."""


class Connection:
    """`run` holds it open in a task of its own, so that the server's failure cannot end the agent's."""

    def __init__(self, session: Session, server: McpServer, settings: dict[str, str], log: MaskedLog) -> None:
        self._session, self._server, self._settings, self._log = session, server, settings, log
        self._client: Client | None = None
        self._opened, self.closed = anyio.Event(), anyio.Event()
        self._life, self._request = anyio.CancelScope(), anyio.CancelScope()
        self._allowance = Allowance(self.lose)
        self.lost: str | None = None

    def lose(self, why: str) -> None:
        self.lost = self.lost or why
        self._life.cancel()
        self._request.cancel()

    async def run(self) -> None:
        with self._life:
            try:
                try:
                    # Some older servers exit when they are probed for the newer protocol.
                    await self._hold("legacy")
                except* MCPError:
                    await self._hold("auto")
            except Exception as error:
                self.lose(f"failed: {_described(error)}")
        self.closed.set()

    async def _hold(self, mode: str) -> None:
        # Checking a result against the server's own schema would run its patterns in our process.
        async with Client(self._transport(), mode=mode, cache=None, validate_tool_results=False) as client:
            self._client = client
            self._opened.set()
            await anyio.sleep_forever()

    def _transport(self) -> AbstractAsyncContextManager[Streams]:
        session, server = self._session, self._server
        if server.command:
            argv = [server.command, *server.args]
            return in_sandbox(session.sandbox, argv, self._settings, self._log, self._allowance, self.lose)
        return over_http(session.machine.llm.connections, server, self._settings, self._allowance, self.lose)

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Raises Lost, or the MCPError with which the server answered."""
        seconds, clock = self._server.timeout_secs, self._session.machine.clock
        self._allowance.renew()
        self._request = anyio.CancelScope()
        if not self.lost:
            with self._request, clock.until(clock.now() + seconds):
                await self._opened.wait()
                assert self._client
                try:
                    return await send(self._client)
                except ConnectionClosedError as error:
                    self.lose(f"closed the connection: {_described(error.__cause__ or error)}")
                except (ValueError, RuntimeError) as error:
                    self.lose(f"answered outside the protocol: {_described(error)}")
        self.lose(f"did not answer within {seconds:g}s (its timeout_secs)")
        raise Lost(self.lost)


def _described(error: BaseException) -> str:
    error = unwrapped(error)
    return str(error) if isinstance(error, MurError | MCPError) else f"{type(error).__name__}: {error}"
