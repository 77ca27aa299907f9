"""The processes that own runs: showing that this one is alive, and reaching the others.

Each owner has a socket. A caller sends one line: the owner's token, a run's key, and perhaps a command, which
gets a reply. Without one, the owner sends a byte whenever that run is worth another look. A service's number
in its place keeps that service running until the caller hangs up.
"""

import hmac
import json
import logging
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal

import anyio
from anyio.abc import SocketStream, TaskGroup, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import BaseModel, ValidationError

from mur_mcp.config.limits import Limits
from mur_mcp.config.settings import RunSettings
from mur_mcp.errors import MurError
from mur_mcp.process.kernel import process_identity
from mur_mcp.runs.request import Caller
from mur_mcp.runs.store import JobRecord, Owner, RunRecord, Store

Answerer = Literal["person", "client", "caller"]


class Command(BaseModel, frozen=True, defer_build=True):
    """What a caller asks of a run's owner. It is obeyed with that caller's authority."""

    verb: Literal["cancel", "answer", "requeue", "restart", "extend", "type"]
    caller: Caller
    job: int | None = None
    # An answer's words, a line to type, or the message for requeued jobs.
    text: str | None = None
    question_id: str = ""
    approved: bool = True
    limits: Limits = Limits()
    by: Answerer = "person"
    failed: bool = False
    # The attempt that the caller was shown. The command is refused for any other.
    attempt: int | None = None
    # How long a typed line may wait for its answer.
    wait: float = 0


def answering(caller: Caller, asker: JobRecord, approved: bool, text: str | None, by: Answerer) -> Command:
    """It answers the question that `asker` had when it was read, and no later one."""
    about = {"job": asker.job, "question_id": asker.question_id}
    return Command.model_validate(
        {"verb": "answer", "caller": caller, "approved": approved, "text": text, "by": by} | about
    )


Obey = Callable[[int, Command], Awaitable[str | None]]
Hold = Callable[[int, int], AbstractContextManager[None]]
OnChange = Callable[[RunRecord], Awaitable[None]]

# The longest path that a Unix socket may have on every platform.
_PATH_BYTES = 103
_LINE_BYTES = 1 << 20
_ELSEWHERE = "mur-bell-"
_GONE = (OSError, anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError)
_REPLY_SECS = 5
# A stalled owner sends nothing, so a wait also looks by itself.
_RECHECK_SECS = 1

log = logging.getLogger(__name__)


def remove_socket(path: Path) -> None:
    path.unlink(missing_ok=True)
    if path.parent.name.startswith(_ELSEWHERE):
        with suppress(OSError):
            path.parent.rmdir()


class Owners:
    """The owners of one store's runs, this process among them.

    It owns this process's socket and heartbeat. For a run of this process, `obey` carries out a command and
    `held` keeps a service. `has_runs` is asked at each beat.
    """

    def __init__(self, store: Store, obey: Obey, held: Hold, has_runs: Callable[[], bool]) -> None:
        self.store, self._obey, self._held, self._has_runs = store, obey, held, has_runs
        self._id, self._token = os.urandom(6).hex(), os.urandom(16).hex()
        self._identity = process_identity(os.getpid()) or ""
        self._settings = RunSettings()
        self._socket: Path | None = None
        self._opening = anyio.Lock()
        self._pause = anyio.CancelScope()
        self._changes: dict[int, anyio.Event] = {}

    async def this_one(self, settings: RunSettings, tasks: TaskGroup) -> Owner:
        """This process's row, for a run that it is about to own. The first call opens its socket."""
        if settings != self._settings:
            self._settings = settings
            self._pause.cancel()
        async with self._opening:
            self._socket = self._socket or await tasks.start(self._serve)
        return self._row()

    def is_own(self, run: RunRecord) -> bool:
        return run.owner.id == self._id

    def notify(self, key: int) -> None:
        if change := self._changes.pop(key, None):
            change.set()

    async def wait_until(
        self,
        run: RunRecord,
        seconds: float,
        until: Callable[[RunRecord], bool],
        on_change: OnChange | None = None,
    ) -> RunRecord:
        with anyio.move_on_after(seconds):
            async with self._call(run) as line:
                while not until(run := self.store.run(run.id)):
                    with anyio.move_on_after(_RECHECK_SECS) as quiet:
                        try:
                            await (line.receive() if line else self._next_change(run.key).wait())
                        except _GONE:
                            line = None
                    if on_change and not quiet.cancelled_caught and not until(run := self.store.run(run.id)):
                        await on_change(run)
        return run

    async def send(self, run: RunRecord, command: Command) -> str | None:
        """Returns what the owner returned, once it has obeyed, and raises what it raised."""
        if self.is_own(run):
            return await self._obeyed(run.key, command)
        reply = None
        with anyio.move_on_after(_REPLY_SECS + command.wait) as patience, suppress(*_GONE):
            async with self._call(run, command.model_dump_json()) as line:
                reply = line and await BufferedByteReceiveStream(line).receive_until(b"\n", _LINE_BYTES)
        owner = f"the server that owns run {run.id} (pid {run.owner.pid})"
        if patience.cancelled_caught:
            what = f"{owner} is stalled: it did not answer in {_REPLY_SECS}s"
            raise MurError(
                "E-ARG-006", what, "it will obey when it wakes; or end that process, and call again"
            )
        if not reply and command.verb != "cancel":
            raise MurError("E-ARG-006", f"{owner} has died, or cannot be reached", "call again")
        if isinstance(outcome := json.loads(reply or "null"), list):
            raise MurError(*outcome)
        return None if outcome is None else str(outcome)

    async def hold(self, run: RunRecord, service: int) -> None:
        """Keeps a service from being dismissed, until this is cancelled or this process dies."""
        with self._held(run.key, service) if self.is_own(run) else nullcontext():
            async with self._call(run, str(service)):
                await anyio.sleep_forever()

    async def _obeyed(self, key: int, command: Command) -> str | None:
        said = await self._obey(key, command)
        await self.store.catch_up()
        return said

    @asynccontextmanager
    async def _call(self, run: RunRecord, command: str = "") -> AsyncIterator[SocketStream | None]:
        """None if the owner is this process, or does not listen."""
        line = None
        try:
            if not self.is_own(run):
                with suppress(*_GONE):
                    line = await anyio.connect_unix(run.owner.socket)
                    await line.send(f"{run.owner.token} {run.key} {command}\n".encode())
            yield line
        finally:
            if line:
                await anyio.aclose_forcefully(line)

    def _next_change(self, key: int) -> anyio.Event:
        return self._changes.setdefault(key, anyio.Event())

    def _row(self) -> Owner:
        beats = (time.time(), time.monotonic(), self._settings.stale_after)
        return Owner(self._id, os.getpid(), self._identity, str(self._socket), *beats, self._token)

    async def _serve(self, *, task_status: TaskStatus[Path]) -> None:
        path = self.store.home.private / f"{self._id}.sock"
        if len(os.fsencode(path)) > _PATH_BYTES:
            path = Path(tempfile.mkdtemp(prefix=_ELSEWHERE, dir="/tmp"), "sock")
        try:
            async with (
                await anyio.create_unix_listener(path, mode=0o600) as listener,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(listener.serve, self._answer)
                task_status.started(path)
                while True:
                    with anyio.CancelScope() as self._pause:
                        await anyio.sleep(self._settings.heartbeat_interval_secs)
                    if self._has_runs():
                        self.store.roster.beat(self._row())
        finally:
            remove_socket(path)

    async def _answer(self, line: SocketStream) -> None:
        async with line, anyio.create_task_group() as tasks:
            with suppress(ValueError, anyio.DelimiterNotFound, *_GONE):
                said = await BufferedByteReceiveStream(line).receive_until(b"\n", _LINE_BYTES)
                token, key, rest = said.split(b" ", 2)
                trusted = hmac.compare_digest(token, self._token.encode())
                if trusted and rest.startswith(b"{"):
                    await line.send(json.dumps(await self._outcome(int(key), rest)).encode() + b"\n")
                elif trusted:
                    tasks.start_soon(self._tell_changes, line, int(key))
                    with self._held(int(key), int(rest)) if rest else nullcontext():
                        await line.receive()
            tasks.cancel_scope.cancel()

    async def _tell_changes(self, line: SocketStream, key: int) -> None:
        with suppress(*_GONE):
            while True:
                change = self._next_change(key)
                # The first byte covers whatever happened while the caller was connecting.
                await line.send(b"!")
                await change.wait()

    async def _outcome(self, key: int, text: bytes) -> str | list[str] | None:
        """What it returned, or the parts of its error. No command, however bad, touches another run."""
        try:
            return await self._obeyed(key, Command.model_validate_json(text))
        except ValidationError:
            what = f"the run's server (pid {os.getpid()}) does not know the command"
            return ["E-ARG-006", what, "restart that server, so that both have the same version"]
        except MurError as error:
            return [error.code or "E-ARG-006", error.what, error.remedy]
        except Exception as error:
            log.exception("a command for run %d failed", key)
            return ["E-RUN-099", repr(error)]
