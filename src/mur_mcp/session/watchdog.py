"""What watches a job whatever it is doing: stop requests, the deadline, heartbeats and its folders' size."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.session.clock import Clock
from mur_mcp.session.disk_usage import Walk
from mur_mcp.session.machine import Machine
from mur_mcp.session.records.trace import Trace
from mur_mcp.session.seam import Heartbeat, JobHost, JobSpec
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement, Stop

# Most commands are over by then, and a watcher would be a good part of their cost.
_WATCH_AFTER_SECS = 0.05
_BASELINE_SECS = 0.05

Contender = Callable[[], Awaitable[Settlement]]


async def watched(work: Contender, watcher: Contender) -> Settlement:
    """The settlement of whichever returns first; the other is cancelled."""
    settlements: list[Settlement] = []

    async def watch() -> None:
        settlements.append(await watcher())
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        timer = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECS, group.start_soon, watch)
        try:
            settlements.append(await work())
        finally:
            timer.cancel()
        group.cancel_scope.cancel()
    return settlements[0]


async def wait_for_stop(spec: JobSpec, host: JobHost, trace: Trace, clock: Clock, started: float) -> Stop:
    deadline = started + spec.deadline[0] if spec.deadline else math.inf
    while True:
        with clock.until(min(deadline, clock.now() + spec.heartbeat_secs)):
            return await host.stop_requested()
        if spec.deadline and clock.now() >= deadline:
            return spec.deadline[1]
        trace.write("turn/heartbeat", running_ms=round((clock.now() - started) * 1000))
        host.emit(Heartbeat())


async def start_baseline(machine: Machine, cwd: Path) -> Walk:
    """A small folder is measured before the job can write in it. A job does not wait for a large one."""
    walk = machine.disk.walk(cwd)
    with anyio.move_on_after(_BASELINE_SECS):
        await walk.size()
    return walk


async def wait_for_breach(session: Session, callers_baseline: Walk | None, work: Path) -> MurError:
    """A caller's folder counts by its growth; our own count whole."""
    machine, folder = session.machine, session.folder
    limit = session.capsule.manifest.capabilities.resources.workdir_max_bytes
    interval = machine.settings.workdir_check_interval_secs
    baseline = await callers_baseline.size() if callers_baseline else 0
    while True:
        # On a shared beat, so that jobs in one folder share the walk.
        await machine.clock.sleep(interval - machine.clock.now() % interval)
        sizes = [max(0, await machine.disk.walk(work).size() - baseline)]
        sizes += await machine.disk.sizes(folder.home, folder.tmp)
        if sum(sizes) > limit:
            break
    session.sandbox.close_to_processes()
    what = (
        f"the job's folders hold {sum(sizes)} bytes ({format_size(sum(sizes))}), "
        f"over workdir_max_bytes of {limit} ({format_size(limit)})"
    )
    breach = MurError("E-RUN-013", what)
    names = (
        f"work {work}{' (growth)' if callers_baseline else ''}",
        f"home {folder.home}",
        f"tmp {folder.tmp}",
    )
    folder.log(str(breach), *(f"  {name}: {size} bytes" for name, size in zip(names, sizes, strict=True)))
    return breach
