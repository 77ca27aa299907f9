"""HTTP connections to models and MCP servers."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from mur_mcp.errors import MurError

_CONNECT_SECS = 30
# httpcore looks at every connection of a pool whenever a request starts or ends.
_POOL_SIZE = 16


class Connections:
    """A machine's pools. Loopback is `direct`: it never goes through the environment's proxy."""

    def __init__(self) -> None:
        self._pools: dict[bool, dict[httpx2.AsyncClient, int]] = {True: {}, False: {}}
        self._tls: ssl.SSLContext | None = None

    def new_client(self, *, direct: bool, **options: Any) -> httpx2.AsyncClient:
        try:
            self._tls = self._tls or httpx2.create_ssl_context()
        except OSError as error:
            what = f"the trusted certificates cannot be read: {error.strerror}"
            raise MurError("E-NET-001", what, "correct SSL_CERT_FILE or SSL_CERT_DIR") from None
        try:
            timeout = httpx2.Timeout(None, connect=_CONNECT_SECS)
            return httpx2.AsyncClient(timeout=timeout, verify=self._tls, trust_env=not direct, **options)
        except (ImportError, ValueError, httpx2.InvalidURL):
            # Not the error's own text, which could hold the proxy's password.
            raise MurError(
                "E-NET-001",
                "the proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY, or the list in NO_PROXY, cannot be used",
                "give the server an http://, https://, socks5:// or socks5h:// proxy, or none",
            ) from None

    @contextmanager
    def borrowed(self, *, direct: bool) -> Iterator[httpx2.AsyncClient]:
        """A pool with room for one more request."""
        pools = self._pools[direct]
        pool = next((pool for pool, users in pools.items() if users < _POOL_SIZE), None)
        pool = pool or self.new_client(direct=direct)
        pools[pool] = pools.get(pool, 0) + 1
        try:
            yield pool
        finally:
            pools[pool] -= 1

    async def aclose(self) -> None:
        for pool in (*self._pools[True], *self._pools[False]):
            await pool.aclose()
