"""The processes that own runs: showing that this one is alive, and reaching the others.

Commands go through the store. An owner's socket only wakes: a caller sends a run's key, and the owner then
looks at its commands, and sends a byte whenever that run is worth another look.
"""

import json
import logging
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import SocketStream, TaskGroup, TaskStatus
from pydantic import ValidationError

from mur_mcp.config.home import Home
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError, quoted
from mur_mcp.runs.ownership.commands import Command
from mur_mcp.runs.store import Owner, RunRecord, Store
from mur_mcp.runs.store.records import new_server_id
from mur_mcp.runs.store.writer import save_heartbeat
from mur_mcp.sandbox import process_identity

# The longest path that a Unix socket may have on every platform.
_PATH_BYTES = 103
_ELSEWHERE = "mur-bell-"
_GONE = (OSError, anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Listener:
    """One waiter's end of a run's notifications."""

    def __init__(self) -> None:
        self._woken = anyio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def wait(self) -> None:
        """Returns at once if it was woken since the last wait."""
        await self._woken.wait()
        self._woken = anyio.Event()


def remove_socket(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.parent.name.startswith(_ELSEWHERE):
        with suppress(OSError):
            path.parent.rmdir()


class Notifier:
    """Wakes the listeners of a run, which it names by its key."""

    def __init__(self) -> None:
        self._listeners: dict[int, set[Listener]] = {}

    def notify(self, key: int) -> None:
        for listener in self._listeners.get(key, ()):
            listener.wake()

    @contextmanager
    def _listener(self, key: int) -> Iterator[Listener]:
        self._listeners.setdefault(key, set()).add(listener := Listener())
        try:
            yield listener
        finally:
            self._listeners[key].remove(listener)
            if not self._listeners[key]:
                del self._listeners[key]

    @asynccontextmanager
    async def listen(self, key: int, owners_socket: str | None) -> AsyncIterator[Listener]:
        """A listener is also woken when the owner dies, since its connection closes."""

        async def relay(path: str) -> None:
            with suppress(*_GONE):
                async with await anyio.connect_unix(path) as stream:
                    await stream.send(b"%d" % key)
                    async for _ in stream:
                        listener.wake()
            listener.wake()

        failure: Exception | None = None
        with self._listener(key) as listener:
            async with anyio.create_task_group() as group:
                if owners_socket:
                    group.start_soon(relay, owners_socket)
                try:
                    yield listener
                except Exception as error:
                    failure = error
                group.cancel_scope.cancel()
        # Raised out here, where the task group cannot wrap it.
        if failure:
            raise failure

    async def serve(
        self, home: Home, name: str, on_call: Callable[[], object], *, task_status: TaskStatus[Path]
    ) -> None:
        async def answer(stream: SocketStream) -> None:
            async with stream, anyio.create_task_group() as group:
                with suppress(ValueError, *_GONE):
                    key = int(await stream.receive(32))
                    on_call()
                    group.start_soon(self._relay_to, stream, key)
                    await stream.receive(1)
                group.cancel_scope.cancel()

        path = home.private / f"{name}.sock"
        if len(os.fsencode(path)) > _PATH_BYTES:
            path = Path(tempfile.mkdtemp(prefix=_ELSEWHERE, dir="/tmp"), "sock")
        try:
            async with await anyio.create_unix_listener(path, mode=0o600) as server:
                task_status.started(path)
                await server.serve(answer)
        finally:
            remove_socket(path)

    async def _relay_to(self, stream: SocketStream, key: int) -> None:
        with self._listener(key) as listener, suppress(*_GONE):
            while True:
                # The first byte covers whatever happened while the caller was connecting.
                await stream.send(b"!")
                await listener.wait()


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


OnChange = Callable[[RunRecord], Awaitable[None]]

_OWNER_REPLY_SECS = 5
# A stalled owner sends no notification.
_RECHECK_SECS = 1


@dataclass(frozen=True)
class Owners:
    """The owners of one store's runs. `obey` is this process's own."""

    store: Store
    notifier: Notifier
    own_id: str
    obey: Obey

    async def wait_until(
        self,
        run: RunRecord,
        seconds: float,
        until: Callable[[RunRecord], bool],
        on_change: OnChange | None = None,
    ) -> RunRecord:
        ours, store = run.owner.id == self.own_id, self.store
        async with self.notifier.listen(run.key, None if ours else run.owner.socket) as listener:
            with anyio.move_on_after(seconds):
                while not until(run := store.run(run.id)):
                    with anyio.move_on_after(None if ours else _RECHECK_SECS) as quiet:
                        await listener.wait()
                    if on_change and not quiet.cancelled_caught and not until(run := store.run(run.id)):
                        await on_change(run)
        return run

    async def send(self, run: RunRecord, command: Command) -> None:
        """Returns once the owner has obeyed, and raises what it raised."""
        if run.owner.id == self.own_id:
            await self.obey(run.key, command)
            await self.store.db.catch_up()
            return
        if run.owner.is_version_1 and (command.failed or command.verb in ("extend", "type")):
            raise older_owner(run)
        commands = self.store.commands
        number = await commands.send(run.key, run.owner.id, command.model_dump_json())

        def is_obeyed(run: RunRecord) -> bool:
            return bool(commands.reply_to(number)) and not self._still_asks(run, command)

        run = await self.wait_until(run, _OWNER_REPLY_SECS, lambda run: is_obeyed(run) or not run.live)
        reply = commands.reply_to(number)
        if not reply and run.live:
            what = (
                f"the server that owns run {run.id} (pid {run.owner.pid}) is stalled: "
                f"it did not answer in {_OWNER_REPLY_SECS}s"
            )
            raise MurError(
                "E-ARG-006", what, "it will obey when it wakes; or end that process, and call again"
            )
        commands.forget(number)
        if failure := json.loads(reply or "[]"):
            raise MurError(*failure)
        if command.verb != "cancel" and run.liveness() == "dead":
            raise MurError("E-ARG-006", f"the server that owned run {run.id} has died", "resume the run")

    def _still_asks(self, run: RunRecord, command: Command) -> bool:
        """An owner of the store's version 1 replies to an answer before it records that the job goes on."""
        askers = self.store.jobs_in(run.key, ["blocked"]) if command.verb == "answer" else []
        return any(asker.question_id == command.question_id for asker in askers)


def older_owner(run: RunRecord) -> MurError:
    what = f"run {run.id} belongs to an older mur-mcp (pid {run.owner.pid}), which cannot do this"
    return MurError("E-ARG-006", what, "wait for the run to end, or cancel it, and then resume it here")
