"""The Executor for a Ray cluster. Ray is imported only here, and in a thread, since that takes a second."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError
from mur_mcp.session.admission import admit_models
from mur_mcp.session.machine import Machine
from mur_mcp.session.seam import JobHost, JobSpec
from mur_mcp.session.settlement import Settlement

if TYPE_CHECKING:
    from mur_mcp.runs.cluster.link import Link

_PROBE_SECS, _CONNECT_SECS = 0.8, 60


class RayExecutor:
    def __init__(self, address: str, settings: RunSettings, machine: Machine, tasks: TaskGroup) -> None:
        self._address, self._settings, self._machine, self._tasks = address, settings, machine, tasks
        self._connection: Future[None] | None = None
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

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        try:
            await self._machine.in_thread(_import_ray)
        except ImportError as error:
            return host.emit(
                Settlement.failed(MurError("E-RAY-001", f"Ray does not load: {error}", "reinstall it"))
            )
        from mur_mcp.runs.cluster.remote_job import RemoteJob

        return host.emit(await RemoteJob(spec, host, self._machine).run(self._link))

    async def _link(self) -> "Link":
        from mur_mcp.runs.cluster.link import Link, place

        if not self._connection or (self._connection.done() and self._connection.exception()):
            self._connection = Future()
            threading.Thread(
                target=self._connect, args=[self._connection], name="mur-ray", daemon=True
            ).start()
        with anyio.move_on_after(_CONNECT_SECS):
            if not self._connection.done():
                await asyncio.shield(asyncio.wrap_future(self._connection))
            node = await place()
            if node not in self._links or self._links[node].lost:
                self._links[node] = Link(node, self._machine, self._settings)
                self._tasks.start_soon(self._links[node].listen)
            await self._links[node].opened
            return self._links[node]
        raise MurError("E-RAY-001", f"no node of {self._address} took the job within {_CONNECT_SECS}s")

    def _connect(self, connection: Future[None]) -> None:
        import ray

        try:
            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            what = f"cannot join the cluster at {self._address}: {' '.join(str(error).split())[:300]}"
            connection.set_exception(
                MurError("E-RAY-001", what, "check its token, and that it has this Ray and Python")
            )
        else:
            connection.set_result(None)


def _import_ray() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import mur_mcp.runs.cluster.remote_job  # noqa: F401
