"""A server's life: it serves until its transport ends or a signal comes, settles its runs and leaves."""

import gc
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

import anyio

from mur_mcp.config.home import Home
from mur_mcp.config.server_log import start_logging
from mur_mcp.mcp.app import MurServer
from mur_mcp.mcp.stdio import serve_stdio
from mur_mcp.runs import upkeep
from mur_mcp.runs.listing import stale_keys
from mur_mcp.runs.supervisor import Supervisor, open_supervisor

Transport = Callable[[MurServer], Coroutine[Any, Any, None]]

# Clients kill a server half a second after they ask it to stop.
_LEAVE_WITHIN_SECS = 0.3
_UPKEEP_SECS = 3600
# At the default of 700, hundreds of waiting tasks age into the oldest generation and set off full
# collections.
_YOUNG_OBJECTS = 20_000

log = logging.getLogger(__name__)


def serve(capsule_folders: Sequence[Path] = (), transport: Transport = serve_stdio) -> NoReturn:
    start_logging(Home.from_environment())
    # What the imports made lives for ever; without this every full collection walks it all.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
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
                await upkeep.collect(
                    supervisor.store, supervisor.engine.machine, supervisor.catalog().settings.runs.keep
                )
            except Exception as error:
                log.warning("old runs could not be tidied: %s", error)
        await anyio.sleep(_UPKEEP_SECS)
