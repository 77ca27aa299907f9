"""SQLite for the store: reads on the event loop, writes batched in a worker thread."""

import errno
import fcntl
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, storage_error
from mur_mcp.runs.store.schema import MIGRATIONS, VERSION

T = TypeVar("T")

_BUSY_SECS = 1.5
# How long a write that nobody awaits lingers for others to share its commit.
_LINGER_SECS = 0.02
_RETRY_SECS = 0.25
_RESERVE_BYTES = 512 * 1024

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Write:
    apply: Callable[[sqlite3.Connection], Any]
    then: Callable[[], object] | None = None
    # A write that nobody awaits is tried again until the store takes it.
    awaited: bool = False
    result: Any = None
    error: Exception | None = None


class Database:
    """The store's file. Writes land in order, and those made with no await between them land together."""

    def __init__(self, home: Home, tasks: TaskGroup) -> None:
        self._path, self._reserve = home.store, home.private / "reserve"
        self._pending: list[_Write] = []
        self._committing = False
        self._any_pending, self._urgent = anyio.Event(), anyio.Event()
        self._thread = anyio.CapacityLimiter(1)
        # It outlasts the other tasks, whose last writes must land.
        self._writing = anyio.CancelScope(shield=True)
        # Why state changes are waiting to be written, if they are.
        self.problem: MurError | None = None
        with self._explained():
            home.create_private()
            self._migrate()
            self._reader, self._writer = self._connect(), self._connect()
            self._file = os.stat(self._path)
        tasks.start_soon(self._write_forever)

    def was_removed(self) -> bool:
        try:
            return not os.path.samestat(self._file, os.stat(self._path))
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def keep_reserve(self) -> None:
        """A file that is given up when the disk fills, so that the store can still record that it did."""
        if not self._reserve.exists():
            with self._explained():
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def rows(self, sql: str, *parameters: object) -> list[Any]:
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

    def post(self, sql: str, parameters: Sequence[object]) -> None:
        """Writes in the background."""
        self._submit(_Write(lambda connection: connection.execute(sql, parameters)))

    def post_function(self, apply: Callable[[sqlite3.Connection], object]) -> None:
        self._submit(_Write(apply))

    def after_commit(self, then: Callable[[], object]) -> None:
        """Calls `then` once the writes so far have landed, however long the store refuses them."""
        self._submit(_Write(lambda _: None, then))

    async def write(self, apply: Callable[[sqlite3.Connection], T]) -> T:
        """Returns once `apply`, and every earlier write, is committed."""
        ended = anyio.Event()
        self._submit(write := _Write(apply, ended.set, awaited=True))
        await ended.wait()
        if write.error:
            raise write.error
        result: T = write.result
        return result

    async def flush(self) -> None:
        await self.write(lambda _: None)

    async def catch_up(self) -> None:
        """Lets a reader see this process's own writes, unless the store is refusing them."""
        if (self._pending or self._committing) and not self.problem:
            with suppress(MurError):
                await self.flush()

    def close(self) -> None:
        self._writing.cancel()
        self._reader.close()
        if not self._committing:
            self._writer.close()

    def _submit(self, write: _Write) -> None:
        self._pending.append(write)
        self._any_pending.set()
        if write.then:
            self._urgent.set()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECS, isolation_level=None, check_same_thread=False
        )
        # NORMAL survives any crash of ours; a power cut can lose the last moments, but not the store.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    def _migrate(self) -> None:
        with closing(self._connect()) as connection:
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
        except (OSError, sqlite3.Error) as error:
            fault = explain(error, self._path)
            if fault.code == "E-STO-004":
                with suppress(OSError):
                    self._reserve.unlink()
            raise fault from None

    async def _write_forever(self) -> None:
        with self._writing:
            while True:
                if not self._pending:
                    await self._any_pending.wait()
                if not self._urgent.is_set():
                    with anyio.move_on_after(_RETRY_SECS if self.problem else _LINGER_SECS):
                        await self._urgent.wait()
                batch, self._pending, self._committing = self._pending, [], True
                self._any_pending, self._urgent = anyio.Event(), anyio.Event()
                await anyio.to_thread.run_sync(
                    self._commit, batch, limiter=self._thread, abandon_on_cancel=True
                )
                self._committing = False
                self._conclude(batch)

    def _commit(self, writes: list[_Write]) -> None:
        """Leaves a result or an error in each."""
        try:
            with self._explained(), self._writer as connection:
                connection.execute("BEGIN IMMEDIATE")
                for write in writes:
                    write.result, write.error = write.apply(connection), None
        except Exception as error:
            if len(writes) > 1 and not _passes(error):
                # Halving finds the statement at fault, and lands the others.
                self._commit(writes[: len(writes) // 2])
                self._commit(writes[len(writes) // 2 :])
            else:
                for write in writes:
                    write.error = error

    def _conclude(self, batch: list[_Write]) -> None:
        kept, self.problem = [], None
        for write in batch:
            if write.error and not write.awaited:
                if isinstance(write.error, MurError) and _passes(write.error):
                    kept.append(write)
                    self.problem = write.error
                    continue
                log.error("a write to the store was dropped: %s", write.error)
            if write.then:
                write.then()
        self._pending[:0] = kept


def _passes(error: Exception) -> bool:
    """Whether the store is at fault and not the statement, so that a later try may work."""
    return isinstance(error, MurError) and error.code.startswith("E-STO")


_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def explain(error: OSError | sqlite3.Error, store: Path) -> MurError:
    if isinstance(error, OSError):
        return storage_error(error, store)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return MurError("E-STO-002", f"the store is locked by another program ({error})", file=str(store))
    if code in _DISK:
        return _disk_fault(error, store)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return MurError("E-STO-003", f"the store is damaged ({error})", file=str(store))
    return MurError("E-RUN-099", f"the store refused a statement ({error})", file=str(store))


def _disk_fault(error: sqlite3.Error, store: Path) -> MurError:
    """SQLite does not say which of these it met."""
    for path in filter(Path.exists, (store.parent, store)):
        if os.statvfs(path).f_flag & os.ST_RDONLY:
            return storage_error(OSError(errno.EROFS, "its disk is read-only"), store)
        if not os.access(path, os.W_OK):
            return storage_error(OSError(errno.EACCES, "permission denied"), path)
    return MurError("E-STO-004", f"the disk is full or cannot be written ({error})", file=str(store))
