"""The server's side of the cluster: its link to each node's actor, and each job as it follows it there."""

import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import anyio
import ray
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream
from pydantic import SecretStr
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError, first_error
from mur_mcp.event_loop import watched_after
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import (
    Extended,
    Heartbeat,
    Iterated,
    JobHost,
    JobSpec,
    Settlement,
    Steering,
    Stopped,
    WorkspaceOpened,
    WorkspaceSaved,
)
from mur_mcp.job.watchdog import WATCH_AFTER_SECS
from mur_mcp.models.providers import check_key
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import bytes_written
from mur_mcp.records.text import timestamp
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.node import GATHER_SECS, Node
from mur_mcp.runs.cluster.transfer import Frame, HostCall, HostReply, NewJob, Order, Records, Withdrawn
from mur_mcp.runs.scheduling.attempt import Signal
from mur_mcp.version import __version__
from mur_mcp.workspace.kept import KeptChanges

START_SECS = 60
# Ray would otherwise kill the fork server along with the actor, before it could kill the jobs' trees.
_SPARE_THE_FORK_SERVER = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


class NodeLost(NamedTuple):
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
        self.jobs: dict[str, MemoryObjectSendStream[Frame | NodeLost]] = {}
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
            job.send_nowait(NodeLost(why))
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


async def _with_keys(capsule: Capsule) -> Capsule:
    """A node has neither the server's environment nor its keychain."""
    keys = [None if capsule.agent_cli else await check_key(model) for model in capsule.models]
    models = tuple(
        model.model_copy(update={"secret": SecretStr(f"text:{key}")}) if key else model
        for model, key in zip(capsule.models, keys, strict=True)
    )
    return replace(
        capsule, models=models, children=tuple([await _with_keys(child) for child in capsule.children])
    )


def _earlier_files(spec: JobSpec) -> transfer.Files:
    work = transfer.pack_work(spec.folder)
    return transfer.RecordsWatch(spec.folder).changed(everything=True) | (work or {})


class RemoteJob:
    """Starts a job on a node, and stands between its host there and its host here."""

    def __init__(self, spec: JobSpec, host: JobHost, machine: Machine) -> None:
        self._spec, self._host, self._machine = spec, host, machine
        self._key = os.urandom(6).hex()
        self._requests: dict[int, anyio.CancelScope] = {}
        self._iterations = spec.iterations
        self._last = (time.time(), "start")
        self.link: Link | None = None
        self._started, self._deadline = time.monotonic(), spec.deadline
        # What the caller asked before the job reached its node.
        self._early_steering: list[Steering] = []

    async def run(self, find_link: Callable[[], Awaitable[Link]]) -> Settlement:
        try:
            with first_error():
                return await self._run(find_link)
        except Stopped as stopped:
            return Settlement.stopped(stopped.stop, self._iterations)
        except (MurError, OSError, ray.exceptions.RayError) as error:
            if not isinstance(cause := getattr(error, "cause", error), MurError):
                cause = MurError("E-RAY-001", " ".join(str(error).split())[-400:])
            written = bytes_written(JobFolder(self._spec.folder).result)
            return replace(Settlement.failed(cause), iterations=self._iterations, output_bytes=written)

    async def _run(self, find_link: Callable[[], Awaitable[Link]]) -> Settlement:
        spec = self._spec
        async with watched_after(WATCH_AFTER_SECS, self._stop_before_start, self._wait_out_deadline):
            link = self.link = await find_link()
            spec = replace(spec, environ=None, capsule=await _with_keys(await link.deliver(spec.capsule)))
            await KeptChanges(self._machine, spec.folder).bundle()
            earlier = await self._machine.in_thread(_earlier_files, spec)
        late = time.monotonic() - self._started
        if self._deadline:
            spec = replace(spec, deadline=(self._deadline[0] - late, self._deadline[1]))
        send, frames = anyio.create_memory_object_stream[Frame | NodeLost](math.inf)
        link.jobs[self._key] = send
        if link.lost:
            send.send_nowait(NodeLost("its worker died"))
        try:
            async with frames, send, anyio.create_task_group() as helpers:
                link.send(self._key, NewJob(spec, earlier))
                helpers.start_soon(self._pass_on_stop, link)
                helpers.start_soon(self._pass_on_steering, link, late)
                while not isinstance(frame := await frames.receive(), Settlement):
                    await self._take(link, frame, helpers)
                helpers.cancel_scope.cancel()
        finally:
            del link.jobs[self._key]
        assert isinstance(frame, Settlement)
        return frame

    async def _stop_before_start(self) -> None:
        raise Stopped(await self._host.stop_requested())

    async def _wait_out_deadline(self) -> None:
        """Until the job reaches its node, its deadline is kept here."""
        while self._deadline:
            with anyio.move_on_after(self._started + self._deadline[0] - time.monotonic()) as waiting:
                steering = await self._host.next_steering()
            if waiting.cancelled_caught:
                raise Stopped(self._deadline[1])
            if isinstance(steering, Extended):
                self._deadline = steering.deadline
            else:
                self._early_steering.append(steering)

    async def _pass_on_stop(self, link: Link) -> None:
        link.send(self._key, await self._host.stop_requested())

    async def _pass_on_steering(self, link: Link, late: float) -> None:
        """The node's clock started `late` seconds after ours."""
        while True:
            steering = (
                self._early_steering.pop(0) if self._early_steering else await self._host.next_steering()
            )
            if isinstance(steering, Extended):
                steering = Extended((steering.deadline[0] - late, steering.deadline[1]))
            link.send(self._key, steering)

    async def _take(self, link: Link, frame: Frame | NodeLost, helpers: TaskGroup) -> None:
        match frame:
            case NodeLost(why):
                what = (
                    f"the node stopped responding — {why} (last: "
                    f"{timestamp(self._last[0])} · {self._last[1]})"
                )
                raise MurError("E-RAY-001", what, f"resume it: {self._spec.resume_with}")
            case Records(files):
                await self._machine.in_thread(transfer.unpack, files, self._spec.folder)
                return
            case WorkspaceOpened() | WorkspaceSaved():
                self._host.emit(replace(frame, folder=self._spec.folder))
            case HostCall():
                self._requests[frame.number] = scope = anyio.CancelScope()
                helpers.start_soon(self._answer, link, frame, scope)
            case Withdrawn(number):
                self._requests.get(number, anyio.CancelScope()).cancel()
            case _:
                self._iterations = frame.iterations if isinstance(frame, Iterated) else self._iterations
                self._host.emit(frame)
        self._last = (
            time.time(),
            "turn/heartbeat" if isinstance(frame, Heartbeat) else type(frame).__name__.lower(),
        )

    async def _answer(self, link: Link, request: HostCall, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                value = await getattr(self._host, request.method)(*request.arguments)
            except (MurError, Stopped) as error:
                value = error
            link.send(self._key, HostReply(request.number, value))
        del self._requests[request.number]
