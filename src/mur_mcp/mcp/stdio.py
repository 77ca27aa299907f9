"""The stdio transport, and noticing a client that has gone where the SDK's cannot."""

import os
import select
import signal
import threading
import time

from mur_mcp.mcp.app import MurServer

_RECHECK_SECS = 0.03
# A socket, which Node gives a child as its stdin, reports the far end's shutdown only by the second.
_HANG_UP = select.POLLHUP | getattr(select, "POLLRDHUP", 0)


async def serve_stdio(server: MurServer) -> None:
    # Copies, because the SDK points descriptors 0 and 1 elsewhere.
    threading.Thread(target=_leave_when_deserted, args=(os.dup(0), os.dup(1)), daemon=True).start()
    await server.run_stdio_async()


def _leave_when_deserted(stdin: int, stdout: int) -> None:
    """With stdin closed and stdout full, the transport would wait for ever on its last write."""
    _happens(stdin, _HANG_UP, None)
    while _happens(stdout, select.POLLOUT, _RECHECK_SECS * 1000):
        time.sleep(_RECHECK_SECS)
    os.kill(os.getpid(), signal.SIGTERM)


def _happens(descriptor: int, events: int, milliseconds: float | None) -> bool:
    watched = select.poll()
    watched.register(descriptor, events)
    return bool(watched.poll(milliseconds))
