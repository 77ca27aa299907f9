"""A job's host on a node, which passes everything on to the server."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from mur_mcp.job.seam import Answer, Event, Noted, Question, Settlement, WorktreeSaved
from mur_mcp.runs.cluster import transfer
from mur_mcp.runs.cluster.frames import Frame, Method, Records, Request, Withdrawn
from mur_mcp.runs.scheduling.waiting import Orders, Signal


class RemoteHost(Orders):
    """The JobHost of a job whose run is in another process."""

    def __init__(self, folder: Path, send: Callable[[Frame], None]) -> None:
        super().__init__()
        self.send = send
        self.settlement: Settlement | None = None
        self.saved: WorktreeSaved | None = None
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
            case WorktreeSaved():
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
        self.send(Request(number := next(self._numbers), method, arguments))
        try:
            while number not in self._answers:
                await self._answered.wait()
        finally:
            if number not in self._answers:
                self.send(Withdrawn(number))
        if isinstance(value := self._answers.pop(number), Exception):
            raise value
        return value
