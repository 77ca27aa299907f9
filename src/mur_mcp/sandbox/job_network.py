"""The ways across the edge of a job's own network: the proxy outward, and published ports inward."""

import socket
from functools import partial

import anyio

from mur_mcp.process.listening import connects_from
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.job_context import JobContext
from mur_mcp.sandbox.network.proxy import serve_proxy
from mur_mcp.sandbox.network.relay import relay
from mur_mcp.sandbox.policy import Policy

_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


async def start_proxy(job: JobContext, policy: Policy, confinement: Confinement) -> int | None:
    """Its port on the job's loopback, if the job needs one."""
    if not ((tree := job.tree) and (listener := await confinement.proxy_listener())):
        return None
    # Jobs that share a loopback may have different host lists, so each proxy serves only its own.
    accepts = (lambda port: connects_from(tree.members(), port)) if policy.spec.loopback else None
    port: int = listener.getsockname()[1]
    job.serve(partial(serve_proxy, listener, policy.network.allow, job.denied_hosts.append, accepts))
    return port


async def publish(job: JobContext, confinement: Confinement, port: int) -> str | None:
    if not (sample := await confinement.private_socket(socket.AF_INET)):
        return None
    sample.close()
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    job.serve(partial(relay, listener, partial(_connect, confinement, port)))
    return url


async def _connect(confinement: Confinement, port: int) -> socket.socket:
    """A server on `localhost` may have taken either address."""
    for family, address in _LOOPBACKS.items():
        inner = await confinement.private_socket(family)
        assert inner
        try:
            inner.setblocking(False)
            inner.connect_ex((address, port))
            await anyio.wait_writable(inner)
            inner.getpeername()
        except BaseException as error:
            inner.close()
            if not isinstance(error, OSError):
                raise
        else:
            return inner
    raise ConnectionRefusedError(f"nothing listens on the job's port {port}")
