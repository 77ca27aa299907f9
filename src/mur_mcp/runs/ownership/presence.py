"""This process as an owner of runs: its heartbeat, its socket, and the commands that others leave for it."""

import json
import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup, TaskStatus
from pydantic import ValidationError

from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError, quoted
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.ownership.notifier import Notifier
from mur_mcp.runs.store import Owner, Store
from mur_mcp.runs.store.records import new_server_id
from mur_mcp.runs.store.run_rows import save_heartbeat
from mur_mcp.sandbox import process_identity

Obey = Callable[[int, Command], Awaitable[None]]

log = logging.getLogger(__name__)


class Presence:
    """Shows other processes on one store that this one is alive, and lets them reach it."""

    def __init__(self, store: Store, notifier: Notifier, obey: Obey, busy: Callable[[], bool]) -> None:
        self.id = new_server_id()
        self._store, self._notifier, self._obey, self._busy = store, notifier, obey, busy
        self._identity = process_identity(os.getpid()) or ""
        self._settings = RunSettings()
        self._socket: Path | None = None
        self._opening, self._obeying = anyio.Lock(), anyio.Lock()
        self._pause = anyio.CancelScope()
        self._tasks: TaskGroup | None = None

    async def owner(self, settings: RunSettings, tasks: TaskGroup) -> Owner:
        """This process's row, for a run that it is about to own. The first call opens its socket."""
        self._store.db.keep_reserve()
        if settings != self._settings:
            self._settings = settings
            self._pause.cancel()
        if self._socket is None:
            async with self._opening:
                self._socket = self._socket or await tasks.start(self._serve)
        return self._row()

    def close(self) -> None:
        if self._tasks:
            self._tasks.cancel_scope.cancel()

    def _row(self) -> Owner:
        beats = (time.time(), time.monotonic(), self._settings.stale_after)
        return Owner(self.id, os.getpid(), self._identity, str(self._socket), *beats)

    async def _serve(self, *, task_status: TaskStatus[Path]) -> None:
        async with anyio.create_task_group() as self._tasks:
            on_call = partial(self._tasks.start_soon, self._obey_waiting)
            task_status.started(
                await self._tasks.start(self._notifier.serve, self._store.home, self.id, on_call)
            )
            while True:
                with anyio.CancelScope() as self._pause:
                    await anyio.sleep(self._settings.heartbeat_interval_secs)
                if self._busy():
                    save_heartbeat(self._store.db, self._row())
                    on_call()

    async def _obey_waiting(self) -> None:
        commands, db = self._store.commands, self._store.db
        async with self._obeying:
            try:
                waiting = commands.waiting_for(self.id)
            except MurError:
                return  # the store is at fault, and the caller's own wait says so
            for number, key, text in waiting:
                commands.answer(number, json.dumps(await self._outcome(key, text)))
                db.after_commit((answered := anyio.Event()).set)
                # Until the answer lands, the command would be found, and obeyed, again.
                await answered.wait()
                self._notifier.notify(key)

    async def _outcome(self, key: int, text: str) -> list[str]:
        """Empty, or the parts of an error. No command, however bad, touches another run."""
        try:
            await self._obey(key, Command.model_validate_json(text))
        except ValidationError:
            what = f"the run's server (pid {os.getpid()}) does not know the command {quoted(text)}"
            return ["E-ARG-006", what, "restart that server, so that both have the same version"]
        except MurError as error:
            return [error.code or "E-ARG-006", error.what, error.remedy]
        except Exception as error:
            log.exception("the command %s failed", quoted(text))
            return ["E-RUN-099", repr(error)]
        return []
