"""What watches a job whatever it is doing: stop requests, the deadline, heartbeats and its folders' size."""

import math
from pathlib import Path

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.session.clock import Clock
from mur_mcp.session.seam import Heartbeat, JobHost, JobSpec
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Stop
from mur_mcp.session.trace import Trace


async def wait_for_stop(spec: JobSpec, host: JobHost, trace: Trace, clock: Clock) -> Stop:
    started = clock.now()
    deadline = started + spec.deadline[0] if spec.deadline else math.inf
    while True:
        with clock.until(min(deadline, clock.now() + spec.heartbeat_secs)):
            return await host.stop_requested()
        if spec.deadline and clock.now() >= deadline:
            return spec.deadline[1]
        trace.write("turn/heartbeat", running_ms=round((clock.now() - started) * 1000))
        host.emit(Heartbeat())


class FolderBreach(MurError):
    pass


async def wait_for_breach(session: Session, callers_cwd: Path | None, work: Path) -> FolderBreach:
    """A caller's folder counts by its growth; our own count whole."""
    machine, folder = session.machine, session.folder
    limit = session.capsule.manifest.capabilities.resources.workdir_max_bytes
    interval = machine.settings.workdir_check_interval_secs
    baseline = await machine.disk.shared_size(callers_cwd) if callers_cwd else 0
    while True:
        # On a shared beat, so that jobs in one folder share the walk.
        await machine.clock.sleep(interval - machine.clock.now() % interval)
        sizes = [max(0, await machine.disk.shared_size(work) - baseline)]
        sizes += await machine.disk.sizes(folder.home, folder.tmp)
        if sum(sizes) > limit:
            break
    session.sandbox.close_to_processes()
    what = (
        f"the job's folders hold {sum(sizes)} bytes ({format_size(sum(sizes))}), "
        f"over workdir_max_bytes of {limit} ({format_size(limit)})"
    )
    breach = FolderBreach("E-RUN-013", what)
    names = (f"work {work}{' (growth)' if callers_cwd else ''}", f"home {folder.home}", f"tmp {folder.tmp}")
    folder.log(str(breach), *(f"  {name}: {size} bytes" for name, size in zip(names, sizes, strict=True)))
    return breach
