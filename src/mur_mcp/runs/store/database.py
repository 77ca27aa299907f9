"""SQLite for the store: reads on the event loop, writes batched in a worker thread."""

import errno
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, storage_error
from mur_mcp.files import locked
from mur_mcp.runs.store.schema import VERSION, upgrade

T = TypeVar("T")

_BUSY_SECS = 1.5
# How long a write that nobody awaits lingers for others to share its commit.
_LINGER_SECS = 0.02
_RETRY_SECS = 0.25
_RESERVE_BYTES = 512 * 1024

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _PendingWrite:
    apply: Callable[[sqlite3.Connection], Any]
    then: Callable[[], object] | None = None
    # A write that nobody awaits is tried again until the store takes it.
    awaited: bool = False
    result: Any = None
    error: Exception | None = None


def _connect(home: Home) -> sqlite3.Connection:
    connection = sqlite3.connect(
        home.store, timeout=_BUSY_SECS, isolation_level=None, check_same_thread=False
    )
    # NORMAL survives any crash of ours; a power cut can lose the last moments, but not the store.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def prepare(home: Home) -> None:
    """Makes the store, or upgrades it. It waits while another process is doing so."""
    try:
        home.create_private()
        with locked(home.private), closing(_connect(home)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                what = f"the store has version {version}, newer than this release's {VERSION}"
                raise MurError("E-STO-001", what, file=str(home.store))
            if version < VERSION:
                upgrade(connection, version, home)
    except (OSError, sqlite3.Error) as error:
        raise _explain(error, home.store) from None


def storable(value: object) -> object:
    """SQLite refuses the lone surrogates that a file name or a model's text can hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


class Database:
    """The store's file. Writes land in order, and those made with no await between them land together."""

    def __init__(self, home: Home, tasks: TaskGroup) -> None:
        self._path, self._reserve = home.store, home.private / "reserve"
        self._pending: list[_PendingWrite] = []
        self._committing = False
        self._any_pending, self._urgent = anyio.Event(), anyio.Event()
        self._thread = anyio.CapacityLimiter(1)
        # It outlasts the other tasks, whose last writes must land.
        self._writing = anyio.CancelScope(shield=True)
        # Why state changes are waiting to be written, if they are.
        self.problem: MurError | None = None
        with self._explained():
            prepare(home)
            self._reader, self._writer = _connect(home), _connect(home)
            self._reader.create_function("casefold", 1, str.casefold)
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
            return self._reader.execute(sql, [*map(storable, parameters)]).fetchall()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads inside it see one moment. Nothing may be awaited there."""
        self.rows("BEGIN")
        try:
            yield
        finally:
            self._reader.rollback()

    def post(self, apply: Callable[[sqlite3.Connection], object]) -> None:
        """Writes in the background."""
        self._submit(_PendingWrite(apply))

    def after_commit(self, then: Callable[[], object]) -> None:
        """Calls `then` once the writes so far have landed, however long the store refuses them."""
        self._submit(_PendingWrite(lambda _: None, then))

    async def write(self, apply: Callable[[sqlite3.Connection], T]) -> T:
        """Returns once `apply`, and every earlier write, is committed."""
        ended = anyio.Event()
        self._submit(write := _PendingWrite(apply, ended.set, awaited=True))
        await ended.wait()
        if write.error:
            raise write.error
        result: T = write.result
        return result

    async def catch_up(self) -> None:
        """Lets a reader see this process's own writes, unless the store is refusing them."""
        if (self._pending or self._committing) and not self.problem:
            with suppress(MurError):
                await self.write(lambda _: None)

    def close(self) -> None:
        self._writing.cancel()
        self._reader.close()
        if not self._committing:
            self._writer.close()

    def _submit(self, write: _PendingWrite) -> None:
        self._pending.append(write)
        self._any_pending.set()
        if write.then:
            self._urgent.set()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            fault = _explain(error, self._path)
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

    def _commit(self, writes: list[_PendingWrite]) -> None:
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

    def _conclude(self, batch: list[_PendingWrite]) -> None:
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


def _explain(error: OSError | sqlite3.Error, store: Path) -> MurError:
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
