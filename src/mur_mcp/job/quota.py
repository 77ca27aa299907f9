"""workdir_max_bytes: the bound on all the folders that a job writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import anyio

from mur_mcp.config.units import format_size
from mur_mcp.errors import MurError
from mur_mcp.job.cli_home import states_folder
from mur_mcp.job.disk_usage import Walk
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import Settlement
from mur_mcp.records.folder import JobFolder

_BASELINE_SECS = 0.05


async def start_baseline(machine: Machine, cwd: Path) -> Walk:
    """A small folder is measured before the job can write in it. A job does not wait for a large one."""
    walk = machine.disk.walk(cwd)
    with anyio.move_on_after(_BASELINE_SECS):
        await walk.size()
    return walk


@dataclass(frozen=True)
class DiskQuota:
    """Measures a job's folders in turn. What it found in its work folder does not count."""

    machine: Machine
    limit: int
    folder: JobFolder
    work: Sequence[Path]
    tmp_layer: Path
    # What the work folders held at the start: known, or being measured.
    baseline: int | Walk
    on_breach: Callable[[], None]

    async def breach(self) -> Settlement:
        """Returns once the folders are too large."""
        clock, disk, folder = self.machine.clock, self.machine.disk, self.folder
        interval = self.machine.settings.workdir_check_interval_secs
        baseline = await self.baseline.size() if isinstance(self.baseline, Walk) else self.baseline
        work = f"work {self.work[0]}{' (growth)' * (self.baseline != 0)}"
        sizes: dict[str, int] = {}
        # Jobs in one folder keep one beat, and share the walk. The others must not all wake at once.
        offset = Random(bytes(self.work[0])).uniform(0, interval)
        while sum(sizes.values()) <= self.limit:
            await clock.sleep(interval - (clock.now() + offset) % interval)
            sizes[work] = max(0, sum([await disk.walk(each).size() for each in self.work]) - baseline)
            own = (folder.home, folder.tmp, states_folder(folder))
            sizes |= zip((f"{each.name} {each}" for each in own), await disk.sizes(*own), strict=True)
            sizes[f"/tmp {self.tmp_layer}"] = await disk.walk(self.tmp_layer).size()
        self.on_breach()
        total = sum(sizes.values())
        what = (
            f"the job's folders hold {total} bytes ({format_size(total)}), "
            f"over workdir_max_bytes of {self.limit} ({format_size(self.limit)})"
        )
        error = MurError("E-RUN-013", what)
        folder.log(str(error), *(f"  {name}: {size} bytes" for name, size in sizes.items()))
        advice = f"resource_limit: workdir_max_bytes — {what}. Write less, or raise it."
        return replace(Settlement.failed(error), resource_limit="workdir_max_bytes", advice=advice)
