"""The server's link to one node's actor."""

import pickle
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import ray
from anyio.streams.memory import MemoryObjectSendStream
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.settings import RunSettings
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.frames import Frame
from mur_mcp.runs.cluster.node import Node
from mur_mcp.session.machine import Machine
from mur_mcp.session.seam import JobSpec
from mur_mcp.version import __version__

START_SECS = 60
# Ray would otherwise kill the fork server along with the actor, before it could kill the jobs' trees.
_SPARE_THE_FORK_SERVER = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


@dataclass(frozen=True)
class Lost:
    """The node will send no more frames."""

    why: str


def node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


async def place() -> str:
    """Ray picks the node: the one to which it sends a task that only says where it is."""
    return str(await _WHERE.remote())


_WHERE = ray.remote(num_cpus=0.01, scheduling_strategy="SPREAD")(node_id)


class Link:
    """The actor on one node, and the jobs that this server has there."""

    def __init__(self, node: str, machine: Machine, settings: RunSettings) -> None:
        self._machine, self._settings = machine, settings
        actor_class: Any = ray.remote(Node).options(
            num_cpus=0,
            max_restarts=0,
            max_task_retries=0,
            max_concurrency=10_000,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env=_SPARE_THE_FORK_SERVER,
        )
        self.actor = actor_class.remote(machine.settings)
        self._serving = self.actor.serve.remote()
        self._opened = self.actor.open.remote(__version__)
        self.jobs: dict[str, MemoryObjectSendStream[Frame | Lost]] = {}
        self.lost = False
        self._parcels: dict[str, Any] = {}
        self._parcels_there: Path

    async def open(self) -> None:
        """Returns once the node takes jobs."""
        self._parcels_there = await self._opened

    async def deliver(self, capsule: Capsule) -> Capsule:
        """Sends its files, once for each version of them. Returns it as the node must see it."""
        names: dict[Path, str] = {}

        def move(path: Path) -> Path:
            names[path] = transfer.parcel_name(path)
            return self._parcels_there / names[path] / path.name

        moved = transfer.relocated(capsule, move)
        for path, name in names.items():
            if name not in self._parcels:
                files = await self._machine.in_thread(transfer.pack, path)
                self._parcels[name] = self._parcels.get(name) or self.actor.receive.remote(name, files)
            await self._parcels[name]
        return moved

    def start(self, key: str, spec: JobSpec, earlier: transfer.Files) -> Awaitable[None]:
        """The capsule goes as bytes, by which the node knows one that it has unpacked before."""
        fields = {name: value for name, value in vars(spec).items() if name != "capsule"}
        started: Awaitable[None] = self.actor.start.remote(key, pickle.dumps(spec.capsule), fields, earlier)
        return started

    async def listen(self) -> None:
        """Hands each frame to its job, until the node dies or goes silent."""
        # Starting the actor can take longer than it may later be silent. Its jobs report a failure.
        with suppress(ray.exceptions.RayError), anyio.move_on_after(START_SECS):
            await self.open()
        bound, why, heard = self._settings.stale_after, None, time.monotonic()
        while not why:
            try:
                with anyio.fail_after(max(0, heard + bound - time.monotonic())):
                    frames = await self.actor.frames.remote(
                        min(self._settings.heartbeat_interval_secs, bound / 2)
                    )
                heard = time.monotonic()
                for key, frame in frames:
                    if key in self.jobs:
                        self.jobs[key].send_nowait(frame)
            except TimeoutError:
                why = f"no frame for {bound:g}s"
            except ray.exceptions.RayError:
                why = "its worker died"
        self.lost = True
        for job in self.jobs.values():
            job.send_nowait(Lost(why))
        # Should it wake, it must not go on with jobs that have been reported as failed.
        await anyio.to_thread.run_sync(ray.kill, self.actor, abandon_on_cancel=True)
