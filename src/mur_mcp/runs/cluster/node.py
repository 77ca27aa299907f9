"""The actor on each node. It runs the same session code, under that node's own cgroups."""

import asyncio
import itertools
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import anyio

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.frames import Frame, Method, Records, Request, Withdrawn
from mur_mcp.session.admission import admit
from mur_mcp.session.clock import Clock
from mur_mcp.session.job import run_job
from mur_mcp.session.machine import Machine, open_machine
from mur_mcp.session.records.folder import remove_tree
from mur_mcp.session.seam import Answer, Event, JobSpec, Question, Warned
from mur_mcp.session.settlement import Settlement, Stop
from mur_mcp.version import __version__

_RECORDS_SECS = 0.5
_LEFTOVERS_SECS = 14 * 86400


class _RemoteHost:
    """The JobHost of a job whose run is in another process."""

    def __init__(self, node: "Node", key: str, folder: Path) -> None:
        self._node, self._key = node, key
        self.records = transfer.RecordsWatch(folder)
        self.stop: asyncio.Future[Stop] = asyncio.get_running_loop().create_future()
        self.waiting: dict[int, asyncio.Future[Any]] = {}
        self.settlement: Settlement | None = None
        self._numbers = itertools.count()

    def send(self, frame: Frame) -> None:
        self._node.outbox.put_nowait((self._key, frame))

    def send_records(self, *, everything: bool) -> None:
        if files := self.records.changed(everything=everything):
            self.send(Records(files))

    def emit(self, event: Event) -> None:
        if isinstance(event, Settlement):
            self.settlement = event  # it goes last, after the records
        else:
            self.send(event)

    async def recorded(self) -> None:
        await self._request("recorded")

    async def stop_requested(self) -> Stop:
        return await asyncio.shield(self.stop)

    async def permit_model_call(self) -> float | None:
        return cast(float | None, await self._request("permit_model_call"))

    async def ask(self, question: Question) -> Answer:
        return cast(Answer, await self._request("ask", question))

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        return cast(str, await self._request("run_fleet", fleet, goal, cwd))

    async def _request(self, method: Method, *arguments: object) -> object:
        # So that a resume on another node repeats no finished step.
        self.send_records(everything=True)
        self.waiting[number := next(self._numbers)] = answer = asyncio.get_running_loop().create_future()
        self.send(Request(number, method, arguments))
        try:
            return await answer
        finally:
            if self.waiting.pop(number, None):
                self.send(Withdrawn(number))


class Node:
    def __init__(self, settings: HostSettings) -> None:
        self._settings, self._home = settings, Home.from_environment()
        self._folder = self._home.private / "remote" / os.urandom(6).hex()
        self.outbox: asyncio.Queue[tuple[str, Frame]] = asyncio.Queue()
        self._jobs: dict[str, _RemoteHost] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, version: str) -> Path:
        """Returns the folder in which parcels are unpacked."""
        if version != __version__:
            raise MurError(
                "E-RAY-001",
                f"{os.uname().nodename} has mur-mcp {__version__}, not {version}",
                "install the same",
            )
        self._home.create_private()
        self._folder.mkdir(parents=True)
        for old in self._folder.parent.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - old.stat().st_mtime > _LEFTOVERS_SECS:
                    remove_tree(old)
        # Never left: the fork server clears up when this process dies.
        self._opened = open_machine(self._home, self._settings, Clock())
        self._machine: Machine = await self._opened.__aenter__()
        return self._folder / "parcels"

    async def receive(self, name: str, files: transfer.Files) -> None:
        await self._machine.in_thread(transfer.unpack, files, self._folder / "parcels" / name)

    async def start(self, key: str, spec: JobSpec, earlier: transfer.Files) -> None:
        spec = replace(spec, folder=self._folder / key)
        self._jobs[key] = host = _RemoteHost(self, key, spec.folder)
        self._tasks.add(task := asyncio.create_task(self._run(key, spec, earlier, host)))
        task.add_done_callback(self._tasks.discard)

    async def stop(self, key: str, stop: Stop) -> None:
        if key in self._jobs and not self._jobs[key].stop.done():
            self._jobs[key].stop.set_result(stop)

    async def answer(self, key: str, number: int, value: object) -> None:
        waiting = self._jobs[key].waiting.pop(number, None) if key in self._jobs else None
        if waiting and not waiting.done():
            waiting.set_exception(value) if isinstance(value, Exception) else waiting.set_result(value)

    async def frames(self, wait: float) -> list[tuple[str, Frame]]:
        """A long poll, because Ray Client cannot stream from an actor."""
        frames = []
        with anyio.move_on_after(wait):
            frames.append(await self.outbox.get())
        return frames + [self.outbox.get_nowait() for _ in range(self.outbox.qsize())]

    async def _run(self, key: str, spec: JobSpec, earlier: transfer.Files, host: _RemoteHost) -> None:
        try:
            for text in await admit(self._machine, spec.capsule):
                host.emit(Warned(text))
            transfer.unpack(earlier, spec.folder)
            async with anyio.create_task_group() as group:
                group.start_soon(self._keep_sending_records, host)
                await run_job(spec, host, self._machine)
                group.cancel_scope.cancel()
            host.send_records(everything=True)
            await self._hand_back_work(spec.folder, host)
        except Exception as error:
            known = (
                error
                if isinstance(error, MurError)
                else MurError("E-RAY-001", f"on {os.uname().nodename}: {error!r}")
            )
            host.settlement = host.settlement or Settlement.failed(known)
        assert host.settlement
        host.send(host.settlement)
        del self._jobs[key]

    async def _keep_sending_records(self, host: _RemoteHost) -> None:
        while True:
            await anyio.sleep(_RECORDS_SECS)
            host.send_records(everything=False)

    async def _hand_back_work(self, folder: Path, host: _RemoteHost) -> None:
        work = (
            None
            if (folder / "worktree.open").exists()
            else await self._machine.in_thread(transfer.pack_work, folder)
        )
        if work is None:
            return host.emit(
                Warned(f"a job's work folder did not travel; it stays in {folder} on {os.uname().nodename}")
            )
        host.send(Records(work))
        return await self._machine.in_thread(remove_tree, folder)
