"""A server's life: it serves until its transport ends or a signal comes, settles its runs and leaves."""

import gc
import logging
import os
import select
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

import anyio

from mur_mcp.config.home import Home
from mur_mcp.config.server_log import start_logging
from mur_mcp.mcp.app import MurServer
from mur_mcp.runs import upkeep
from mur_mcp.runs.listing import stale_keys
from mur_mcp.runs.supervisor import Supervisor, open_supervisor

log = logging.getLogger(__name__)

Transport = Callable[[MurServer], Coroutine[Any, Any, None]]
# Clients kill a server half a second after they ask it to stop.
_LEAVE_WITHIN_SECS = 0.3
_UPKEEP_SECS, _RECHECK_SECS = 3600, 0.03
# Node gives a child a socket as its stdin, and only POLLRDHUP reports that a socket's far end has shut down.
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


def serve(capsule_folders: Sequence[Path] = (), transport: Transport = serve_stdio) -> NoReturn:
    start_logging(Home.from_environment())
    # What the imports made lives for ever; without this every full collection walks it all.
    gc.freeze()
    gc.enable()
    anyio.run(_serve, capsule_folders, transport)
    raise AssertionError("the server leaves by os._exit")


async def _serve(capsule_folders: Sequence[Path], transport: Transport) -> None:
    leaving, status = anyio.Event(), 0

    async def run_transport(server: MurServer) -> None:
        nonlocal status
        try:
            await transport(server)
        except Exception:
            log.exception("the transport failed")
            status = 1
        leaving.set()

    async def await_signal(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        leaving.set()

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        # Never left: the stdio transport cannot be cancelled while it reads.
        async with anyio.create_task_group() as serving:
            serving.start_soon(await_signal, signals)
            async with open_supervisor(Home.from_environment(), "mcp", capsule_folders) as supervisor:
                serving.start_soon(run_transport, MurServer(supervisor))
                supervisor.engine.tasks.start_soon(_keep_tidy, supervisor)
                for line in stale_keys(supervisor.catalog()):
                    log.warning("%s", line)
                await leaving.wait()
                # Jobs in a worker thread cannot be hurried. The fork server clears up whatever is left.
                threading.Timer(_LEAVE_WITHIN_SECS, os._exit, [status]).start()
            os._exit(status)


async def _keep_tidy(supervisor: Supervisor) -> None:
    while True:
        if supervisor.engine.home.store.exists():
            try:
                keep = supervisor.catalog().settings.runs.keep
                await upkeep.collect(supervisor.store, supervisor.engine.machine, keep)
            except Exception as error:
                log.warning("old runs could not be tidied: %s", error)
        await anyio.sleep(_UPKEEP_SECS)
