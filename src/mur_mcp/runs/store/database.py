"""SQLite for the store: reads on the event loop, writes batched in one thread."""

import asyncio
import fcntl
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.runs.store.schema import MIGRATIONS, VERSION

T = TypeVar("T")

_BUSY_SECS = 1.5
# How long a write that nobody awaits lingers for others to share its commit.
_LINGER_SECS = 0.02
_RETRY_SECS = 0.25
_RESERVE_BYTES = 512 * 1024


@dataclass
class _Write:
    apply: Callable[[sqlite3.Connection], Any]
    # Set when somebody awaits the write. Other writes are retried until they land.
    outcome: Future[Any] | None = None
    then: Callable[[], object] | None = None


class Database:
    def __init__(self, home: Home) -> None:
        self._path, self._reserve = home.store, home.private / "reserve"
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._submitted = self._landed = 0
        # Why state changes are waiting to be written, if they are.
        self.problem: MurError | None = None
        with self._explained():
            home.create_private()
            self._migrate()
            self._reader = self._connect()
            writer = self._connect()
        self._thread = threading.Thread(
            target=self._write_forever, args=(writer,), name="mur-store", daemon=True
        )
        self._thread.start()

    def keep_reserve(self) -> None:
        """A file that is given up when the disk fills, so that the store can still record that it did."""
        if not self._reserve.exists():
            with self._explained():
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def rows(self, sql: str, *parameters: object) -> list[sqlite3.Row]:
        with self._explained():
            return self._reader.execute(sql, parameters).fetchall()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads inside it see one moment. Nothing may be awaited there."""
        self.rows("BEGIN")
        try:
            yield
        finally:
            self._reader.rollback()

    def post(self, sql: str, parameters: Sequence[object], then: Callable[[], object] | None = None) -> None:
        self.post_function(lambda connection: connection.execute(sql, parameters), then)

    def post_function(
        self, apply: Callable[[sqlite3.Connection], object], then: Callable[[], object] | None = None
    ) -> None:
        """Writes in the background; `then` runs on the event loop after the commit."""
        self._submit(_Write(apply, then=then))

    async def write(self, apply: Callable[[sqlite3.Connection], T]) -> T:
        """Returns once `apply`, and every earlier write, is committed."""
        outcome: Future[T] = Future()
        self._submit(_Write(apply, outcome))
        return await asyncio.shield(asyncio.wrap_future(outcome))

    async def flush(self) -> None:
        await self.write(lambda _: None)

    async def catch_up(self) -> None:
        """Lets a reader see this process's own writes, unless the store is refusing them."""
        if self._landed != self._submitted and not self.problem:
            with suppress(MurError):
                await self.flush()

    def close(self) -> None:
        self._queue.put(None)
        self._urgent.set()
        self._thread.join(0.05)
        self._reader.close()

    def _submit(self, write: _Write) -> None:
        self._submitted += 1
        self._queue.put(write)
        if write.outcome or write.then:
            self._urgent.set()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECS, isolation_level=None, check_same_thread=False
        )
        connection.row_factory = sqlite3.Row
        # NORMAL survives any crash of ours; a power cut can lose the last moments, but not the store.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    def _migrate(self) -> None:
        connection = self._connect()
        try:
            if self._version(connection) == VERSION:
                return
            # Two servers that switch one file to WAL at once fail without waiting.
            with self._path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("BEGIN IMMEDIATE")
                for step in MIGRATIONS[self._version(connection) :]:
                    for statement in step:
                        connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {VERSION}")
                connection.commit()
        finally:
            connection.close()

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            what = f"the store has version {version}, newer than this release's {VERSION}"
            raise MurError("E-STO-001", what, file=str(self._path))
        return version

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MurError(
                "E-STO-004", f"cannot be written: {error.strerror}", file=str(self._path)
            ) from None
        except sqlite3.DatabaseError as error:
            match getattr(error, "sqlite_errorcode", 0) & 0xFF:
                case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                    code, what = "E-STO-002", "the store is locked by another program"
                case (
                    sqlite3.SQLITE_FULL
                    | sqlite3.SQLITE_IOERR
                    | sqlite3.SQLITE_READONLY
                    | sqlite3.SQLITE_CANTOPEN
                ):
                    code, what = "E-STO-004", "the disk is full or cannot be written"
                    with suppress(OSError):
                        self._reserve.unlink()
                case _:
                    code, what = "E-STO-003", "the store is damaged"
            raise MurError(code, f"{what} ({error})", file=str(self._path)) from None

    def _write_forever(self, connection: sqlite3.Connection) -> None:
        batch: list[_Write | None] = []
        while None not in batch:
            if not batch:
                batch.append(self._queue.get())
            self._urgent.wait(_RETRY_SECS if self.problem else _LINGER_SECS)
            self._urgent.clear()
            while not self._queue.empty():
                batch.append(self._queue.get())
            kept = self._commit(connection, [write for write in batch if write])
            batch = [None] if None in batch else [*kept]
        connection.close()

    def _commit(self, connection: sqlite3.Connection, writes: list[_Write]) -> list[_Write]:
        """Returns the writes to try again."""
        try:
            with self._explained(), connection:
                connection.execute("BEGIN IMMEDIATE")
                results = [write.apply(connection) for write in writes]
        except Exception as error:
            kept = [write for write in writes if not write.outcome and isinstance(error, MurError)]
            self.problem = error if kept and isinstance(error, MurError) else None
            self._landed += len(writes) - len(kept)
            for write in writes:
                if write.outcome:
                    write.outcome.set_exception(error)
            return kept
        self.problem = None
        self._landed += len(writes)
        for write, result in zip(writes, results, strict=True):
            if write.outcome:
                write.outcome.set_result(result)
            elif write.then:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(write.then)
        return []


def storable(value: object) -> object:
    """SQLite refuses the lone surrogates that a file name or a model's text can hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def stamp() -> int:
    return time.time_ns()
