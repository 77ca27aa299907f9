"""The Executor for a Ray cluster. Ray is imported only here, and in a thread, since that takes a second."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError
from mur_mcp.job.admission import admit_models
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobHost, JobSpec, Settlement
from mur_mcp.runs.planning.planner import require_under_ceiling
from mur_mcp.runs.request import JobRequest, RunRequest

if TYPE_CHECKING:
    from mur_mcp.runs.cluster.link import Link

_PROBE_SECS = 0.8
_VACANT_SECS = 0.1


class RayExecutor:
    """Runs each job on a node that Ray picks."""

    def __init__(self, address: str, settings: RunSettings, machine: Machine, tasks: TaskGroup) -> None:
        self._address, self._settings, self._machine, self._tasks = address, settings, machine, tasks
        self._joined, self._joining = False, threading.Lock()
        self._one_thread = anyio.CapacityLimiter(1)
        self._vacated: deque[tuple[Link, float]] = deque()
        self._links: dict[str, Link] = {}

    async def admit(self, capsule: Capsule) -> list[str]:
        """What depends on a node is checked there, when the job starts."""
        if not find_spec("ray"):
            raise MurError(
                "E-RAY-001", "executor.ray is set, but Ray is not installed", "pip install 'mur-mcp[ray]'"
            )
        place = urlsplit(self._address if "://" in self._address else f"//{self._address}")
        try:
            if place.hostname and place.port:
                with anyio.fail_after(_PROBE_SECS):
                    await (await anyio.connect_tcp(place.hostname, place.port)).aclose()
        except (OSError, ValueError):
            remedy = "start the cluster, or correct executor.ray in config.yaml"
            raise MurError("E-RAY-001", f"no Ray cluster answers at {self._address}", remedy) from None
        return await admit_models(capsule) if capsule.models and not capsule.agent_cli else []

    async def admit_call(
        self, request: RunRequest, jobs: Sequence[JobRequest], capsules: Iterable[Capsule]
    ) -> list[str]:
        """A node checks `ports` against itself, and its own ceiling holds whatever `memory` says."""
        ceiling = self._machine.settings.memory_ceiling_bytes
        if request.memory and ceiling:
            require_under_ceiling(request.memory, ceiling)
        if any(job.ready for job in jobs):
            what = "`ready` is refused on Ray, where a service and its followers may be on different nodes"
            raise MurError("E-RAY-001", what, "start the service in the job that uses it")
        if request.isolation != "none" and any(job.after for job in jobs):
            what = "`after` with isolation is refused on Ray, where each job's copy is on its own node"
            raise MurError("E-RAY-001", what, "leave `isolation` out, or join the steps in one job")
        return []

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        try:
            if not self._joined:
                await self._machine.in_thread(_import_ray)
        except ImportError as error:
            return host.emit(
                Settlement.failed(MurError("E-RAY-001", f"Ray does not load: {error}", "reinstall it"))
            )
        from mur_mcp.runs.cluster.link import RemoteJob

        job = RemoteJob(spec, host, self._machine)
        ending = await job.run(self._link)
        if job.link:
            self._vacated.append((job.link, anyio.current_time()))
        return host.emit(ending)

    async def _link(self) -> "Link":
        from mur_mcp.runs.cluster.link import START_SECS, Link, place

        # Asking Ray costs as much as a short job, so the next job takes the place of one that has just ended.
        while self._vacated:
            link, since = self._vacated.popleft()
            if not link.lost and anyio.current_time() - since < _VACANT_SECS:
                return link
        with anyio.move_on_after(START_SECS):
            if not self._joined:
                await anyio.to_thread.run_sync(self._join, abandon_on_cancel=True, limiter=self._one_thread)
            node = await place()
            if node not in self._links or self._links[node].lost:
                self._links[node] = Link(node, self._machine, self._settings)
                self._tasks.start_soon(self._links[node].serve)
            await self._links[node].open()
            return self._links[node]
        raise MurError("E-RAY-001", f"no node of {self._address} took the job within {START_SECS}s")

    def _join(self) -> None:
        import ray

        try:
            # A thread whose job gave up may still be joining.
            with self._joining:
                if not self._joined:
                    ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
                    self._joined = True
        except Exception as error:
            what = f"cannot join the cluster at {self._address}: {' '.join(str(error).split())[:300]}"
            raise MurError(
                "E-RAY-001", what, "check its token, and that it has this Ray and Python"
            ) from None


def _import_ray() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import mur_mcp.runs.cluster.link  # noqa: F401
