"""The actor on each node. It runs the same job code, under that node's own cgroups."""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError
from mur_mcp.event_loop import watched_after
from mur_mcp.job.admission import admit
from mur_mcp.job.job import run_job
from mur_mcp.job.machine import Clock, Machine, open_machine
from mur_mcp.job.seam import Answer, Event, JobSpec, Noted, Question, Settlement, Warned, WorkspaceSaved
from mur_mcp.records.folder import remove_tree
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.transfer import (
    Frame,
    HostCall,
    HostReply,
    Method,
    NewJob,
    Order,
    Records,
    Withdrawn,
)
from mur_mcp.runs.planning.planner import admit_private_ports
from mur_mcp.runs.scheduling.attempt import Orders, Signal
from mur_mcp.version import __version__
from mur_mcp.workspace.kept import KeptChanges, collect_copies


class RemoteHost(Orders):
    """The JobHost of a job whose run is in another process."""

    def __init__(self, folder: Path, send: Callable[[Frame], None]) -> None:
        super().__init__()
        self.send = send
        self.settlement: Settlement | None = None
        self.saved: WorkspaceSaved | None = None
        self._folder, self._records = folder, transfer.RecordsWatch(folder)
        self._answers: dict[int, object] = {}
        self._numbers, self._answered = itertools.count(), Signal()

    def answer(self, number: int, value: object) -> None:
        self._answers[number] = value
        self._answered.set()

    def send_records(self, *, everything: bool) -> None:
        if files := self._records.changed(everything=everything):
            self.send(Records(files))

    def emit(self, event: Event) -> None:
        match event:
            # These two go last, after the files that they speak of.
            case Settlement():
                self.settlement = event
            case WorkspaceSaved():
                self.saved = event
            case Noted(tmp_writes=str(folder)) if Path(folder).is_relative_to(self._folder):
                self.send(replace(event, tmp_writes=None))  # it is removed with the job's folder
            case _:
                self.send(event)

    async def recorded(self) -> None:
        await self._request("recorded")

    async def permit_model_call(self) -> float | None:
        return cast(float | None, await self._request("permit_model_call"))

    async def ask(self, question: Question) -> Answer:
        return cast(Answer, await self._request("ask", question))

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        return cast(str, await self._request("run_fleet", fleet, goal, cwd))

    async def _request(self, method: Method, *arguments: object) -> object:
        # So that a resume on another node repeats no finished step.
        self.send_records(everything=True)
        self.send(HostCall(number := next(self._numbers), method, arguments))
        try:
            while number not in self._answers:
                await self._answered.wait()
        finally:
            if number not in self._answers:
                self.send(Withdrawn(number))
        if isinstance(value := self._answers.pop(number), Exception):
            raise value
        return value


_RECORDS_SECS = 0.5
_LEFTOVERS_SECS = 14 * 86400
GATHER_SECS = 0.005


class Node:
    """Runs one server's jobs on one machine. Ray calls each method in a task of its own."""

    def __init__(self, settings: HostSettings) -> None:
        self._settings, self._home = settings, Home.from_environment()
        self._folder = self._home.private / "remote" / os.urandom(6).hex()
        self._jobs: dict[str, RemoteHost] = {}
        self._outbox: list[tuple[str, Frame]] = []
        self._changed = Signal()
        self._serving, self._failure = False, ""
        self._machine: Machine
        self._tasks: TaskGroup

    async def serve(self) -> None:
        """Owns the jobs' tasks, so it never returns. The fork server clears up when this process dies."""
        try:
            self._tidy()
            async with (
                open_machine(self._home, self._settings, Clock()) as self._machine,
                anyio.create_task_group() as self._tasks,
            ):
                self._serving = True
                self._changed.set()
                with suppress(MurError):
                    await collect_copies(self._machine)
                await anyio.sleep_forever()
        except Exception as error:
            self._failure = repr(error)
            self._changed.set()

    async def open(self, version: str) -> Path:
        """Returns the folder in which parcels are unpacked, once jobs can start."""
        node = os.uname().nodename
        if version != __version__:
            raise MurError(
                "E-RAY-001", f"{node} has mur-mcp {__version__}, not {version}", "install the same"
            )
        while not (self._serving or self._failure):
            await self._changed.wait()
        if self._failure:
            raise MurError("E-RAY-001", f"on {node}: {self._failure}", "run `mur-mcp doctor` there")
        return self._folder / "parcels"

    async def receive(self, name: str, files: transfer.Files) -> None:
        await self._machine.in_thread(transfer.unpack, files, self._folder / "parcels" / name)

    async def obey(self, orders: list[tuple[str, Order]]) -> None:
        for key, order in orders:
            if isinstance(order, NewJob):
                self._start(key, order.spec, order.earlier)
            elif key not in self._jobs:
                continue
            elif isinstance(order, HostReply):
                self._jobs[key].answer(order.number, order.value)
            else:
                self._jobs[key].tell(order)

    async def frames(self, wait: float) -> list[tuple[str, Frame]]:
        """A long poll, because Ray Client cannot stream from an actor."""
        with anyio.move_on_after(wait):
            while not self._outbox:
                await self._changed.wait()
        # Frames come in bursts, and each poll costs more than a frame does.
        await anyio.sleep(GATHER_SECS)
        frames, self._outbox = self._outbox, []
        return frames

    def _start(self, key: str, spec: JobSpec, earlier: transfer.Files) -> None:
        tmp = spec.place.tmp and self._folder / spec.place.tmp.parent.name / spec.place.tmp.name
        spec = replace(spec, folder=self._folder / key, place=replace(spec.place, tmp=tmp))
        self._jobs[key] = RemoteHost(spec.folder, partial(self._send, key))
        self._tasks.start_soon(self._run, key, spec, earlier)

    def _send(self, key: str, frame: Frame) -> None:
        self._outbox.append((key, frame))
        self._changed.set()

    def _tidy(self) -> None:
        self._home.create_private()
        self._folder.mkdir(parents=True)
        for old in self._folder.parent.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - old.stat().st_mtime > _LEFTOVERS_SECS:
                    remove_tree(old)

    async def _run(self, key: str, spec: JobSpec, earlier: transfer.Files) -> None:
        host = self._jobs[key]
        try:
            warnings = await admit(self._machine, spec.capsule)
            warnings += await admit_private_ports(self._machine, spec.capsule) if spec.loopback else []
            for text in warnings:
                host.emit(Warned(text))
            transfer.unpack(earlier, spec.folder)
            async with watched_after(_RECORDS_SECS, partial(self._keep_sending_records, host)):
                await run_job(spec, host, self._machine)
            host.send_records(everything=True)
            await self._hand_back_work(spec.folder, host)
        except Exception as error:
            if not isinstance(error, MurError):
                error = MurError("E-RAY-001", f"on {os.uname().nodename}: {error!r}")
            host.settlement = host.settlement or Settlement.failed(error)
        if host.saved:
            host.send(host.saved)
        assert host.settlement
        host.send(host.settlement)
        del self._jobs[key]

    async def _keep_sending_records(self, host: RemoteHost) -> None:
        while True:
            host.send_records(everything=False)
            await anyio.sleep(_RECORDS_SECS)

    async def _hand_back_work(self, folder: Path, host: RemoteHost) -> None:
        await (kept := KeptChanges(self._machine, folder)).bundle()
        if kept.is_open or (work := await self._machine.in_thread(transfer.pack_work, folder)) is None:
            host.emit(
                Warned(f"a job's work folder did not travel; it stays in {folder} on {os.uname().nodename}")
            )
        else:
            host.send(Records(work))
            await self._machine.in_thread(remove_tree, folder)
