"""The server's link to one node's actor."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import anyio
import ray
from anyio.streams.memory import MemoryObjectSendStream
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.settings import RunSettings
from mur_mcp.job.machine import Machine
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.frames import Frame, Order
from mur_mcp.runs.cluster.node import GATHER_SECS, Node
from mur_mcp.runs.scheduling.attempt import Signal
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
        self._actor = actor_class.remote(machine.settings)
        self._serving = self._actor.serve.remote()
        self._opened = self._actor.open.remote(__version__)
        self.jobs: dict[str, MemoryObjectSendStream[Frame | Lost]] = {}
        self.lost = False
        self._outbox: list[tuple[str, Order]] = []
        self._ordered = Signal()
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
                self._parcels[name] = self._parcels.get(name) or self._actor.receive.remote(name, files)
            await self._parcels[name]
        return moved

    def send(self, key: str, order: Order) -> None:
        """Orders arrive in the order that they were sent."""
        self._outbox.append((key, order))
        self._ordered.set()

    async def serve(self) -> None:
        """Carries orders and frames, until the node dies or goes silent."""
        # Starting the actor can take longer than it may later be silent. Its jobs report a failure.
        with suppress(ray.exceptions.RayError), anyio.move_on_after(START_SECS):
            await self.open()
        try:
            async with anyio.create_task_group() as directions:
                directions.start_soon(self._send_orders)
                await self._receive_frames()
        except* TimeoutError:
            why = f"no frame for {self._settings.stale_after:g}s"
        except* ray.exceptions.RayError:
            why = "its worker died"
        self.lost = True
        for job in self.jobs.values():
            job.send_nowait(Lost(why))
        # Should it wake, it must not go on with jobs that have been reported as failed.
        await anyio.to_thread.run_sync(ray.kill, self._actor, abandon_on_cancel=True)

    async def _send_orders(self) -> NoReturn:
        while True:
            while not self._outbox:
                await self._ordered.wait()
            # A call costs more than a short job does, so it takes all the orders of a burst.
            await anyio.sleep(GATHER_SECS)
            orders, self._outbox = self._outbox, []
            await self._actor.obey.remote(orders)

    async def _receive_frames(self) -> NoReturn:
        bound = self._settings.stale_after
        while True:
            with anyio.fail_after(bound):
                frames = await self._actor.frames.remote(
                    min(self._settings.heartbeat_interval_secs, bound / 2)
                )
            for key, frame in frames:
                if key in self.jobs:
                    self.jobs[key].send_nowait(frame)
