"""What a failure of SQLite or of the disk means to the user."""

import errno
import os
import sqlite3
from pathlib import Path

from mur_mcp.errors import MurError, storage_error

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
