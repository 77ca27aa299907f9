"""A job's host on a node, which passes everything on to the server."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.frames import Frame, Method, Records, Request, Withdrawn
from mur_mcp.runs.scheduling.waiting import Signal
from mur_mcp.session.seam import Answer, Event, Noted, Question, Steering, WorktreeSaved
from mur_mcp.session.settlement import Settlement, Stop


class RemoteHost:
    """The SteeringHost of a job whose run is in another process."""

    def __init__(self, folder: Path, send: Callable[[Frame], None]) -> None:
        self.send = send
        self.settlement: Settlement | None = None
        self.saved: WorktreeSaved | None = None
        self._folder, self._records = folder, transfer.RecordsWatch(folder)
        self._stop: Stop | None = None
        self._steering: deque[Steering] = deque()
        self._answers: dict[int, object] = {}
        self._numbers, self._changed = itertools.count(), Signal()

    def tell(self, order: Stop | Steering) -> None:
        if isinstance(order, Stop):
            self._stop = self._stop or order
        else:
            self._steering.append(order)
        self._changed.set()

    def answer(self, number: int, value: object) -> None:
        self._answers[number] = value
        self._changed.set()

    def send_records(self, *, everything: bool) -> None:
        if files := self._records.changed(everything=everything):
            self.send(Records(files))

    def emit(self, event: Event) -> None:
        match event:
            # These two go last, after the files that they speak of.
            case Settlement():
                self.settlement = event
            case WorktreeSaved():
                self.saved = event
            case Noted(tmp_writes=str(folder)) if Path(folder).is_relative_to(self._folder):
                self.send(replace(event, tmp_writes=None))  # it is removed with the job's folder
            case _:
                self.send(event)

    async def recorded(self) -> None:
        await self._request("recorded")

    async def stop_requested(self) -> Stop:
        while not self._stop:
            await self._changed.wait()
        return self._stop

    async def next_steering(self) -> Steering:
        while not self._steering:
            await self._changed.wait()
        return self._steering.popleft()

    async def permit_model_call(self) -> float | None:
        return cast(float | None, await self._request("permit_model_call"))

    async def ask(self, question: Question) -> Answer:
        return cast(Answer, await self._request("ask", question))

    async def run_fleet(self, fleet: str, goal: str | None, cwd: Path) -> str:
        return cast(str, await self._request("run_fleet", fleet, goal, cwd))

    async def _request(self, method: Method, *arguments: object) -> object:
        # So that a resume on another node repeats no finished step.
        self.send_records(everything=True)
        self.send(Request(number := next(self._numbers), method, arguments))
        try:
            while number not in self._answers:
                await self._changed.wait()
        finally:
            if number not in self._answers:
                self.send(Withdrawn(number))
        if isinstance(value := self._answers.pop(number), Exception):
            raise value
        return value
