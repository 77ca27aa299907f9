"""The content store: what a project's files have held, each content once, under the name of its hash.

Making a file costs more than filling one, so small contents are rows of one SQLite file, the pack. Large ones
are files beside it, which can be streamed and reflinked.
"""

import errno
import fcntl
import hashlib
import marshal
import os
import sqlite3
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

import anyio
from anyio.from_thread import check_cancelled

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import locked, replacing
from mur_mcp.workspace import unpacker

NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# Starts the name of a content that was taken without being read, and so is not its hash.
UNREAD = "unread-"
LARGE_BYTES, _BATCH_BYTES, _NAME_CHARS = 1 << 18, 4 << 20, 40
_FICLONE = 0x40049409
_SCHEMA = """
PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS contents (name TEXT PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS seen (tree TEXT, folder BLOB, listing TEXT, size INT, names BLOB, marks BLOB,
    PRIMARY KEY (tree, folder));
PRAGMA user_version = 1;
"""


def checkpoint() -> None:
    """Ends slow work whose caller was cancelled. The migration has no such caller."""
    with suppress(anyio.NoEventLoopError):
        check_cancelled()


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Says what a failure of the disk, the pack or git stood in the way of."""
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror}: {str(error.filename)[-150:]}" if error.filename else error.strerror
        raise MurError("E-GIT-001", f"{what}: {cause or error}", remedy) from None
    except sqlite3.Error as error:
        raise MurError("E-GIT-001", f"{what}: the content store says: {error}", remedy) from None
    except MurError as error:
        if error.code != "E-GIT-001":
            raise
        raise MurError("E-GIT-001", f"{what}: {error.what}", remedy) from None


def short_hash(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:20]


def open_file(path: str | Path, folder: int | None = None) -> IO[bytes]:
    """Refuses a link, and a pipe, which would never answer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileNotFoundError(2, "Not a regular file", str(path))
    return open(descriptor, "rb", buffering=0)


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(LARGE_BYTES):
        checkpoint()
        yield chunk


def name_of(content: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in content:
        digest.update(chunk)
    return digest.hexdigest()[:_NAME_CHARS]


@cache
def _fclonefileat() -> Callable[[int, int, bytes, int], int] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), "fclonefileat", None)


def _copy(source: IO[bytes], target: str, folder: int | None = None) -> None:
    """By reflink, where the file system has it."""
    clone = _fclonefileat()
    if clone and clone(source.fileno(), -2 if folder is None else folder, os.fsencode(target), 0) == 0:
        return
    with open(os.open(target, NEW_FILE_FLAGS, 0o600, dir_fd=folder), "wb") as made:
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.ioctl(made, _FICLONE, source.fileno())
                return
        source.seek(0)
        made.writelines(chunks(source))


class Seen(NamedTuple):
    """A folder as the last scan found it. A file whose mark is the same need not be read again."""

    listing: str
    size: int
    names: bytes
    marks: bytes


class Contents:
    """An open content store, for one thread. What is added is safe only after `flush`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._large = folder, f"{folder}/large"
        self._pending: dict[str, bytes] = {}
        self._pending_bytes, self._durable = 0, False
        os.makedirs(self._large, exist_ok=True)
        self._pack = sqlite3.connect(folder / "pack.sqlite3", timeout=60)
        if not (version := self._pack.execute("PRAGMA user_version").fetchone()[0]):
            with locked(folder):
                self._pack.executescript(_SCHEMA)
        elif version > 1:
            raise MurError("E-STO-001", f"{folder} has version {version} of the content store")
        self._pack.execute("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._pack.close()

    def make_durable(self) -> None:
        """From now on, what is flushed outlasts a power cut."""
        self._durable = True
        self._pack.execute("PRAGMA synchronous = FULL")

    def add_bytes(self, content: bytes) -> str:
        self._put(name := name_of([content]), content)
        return name

    def add(self, source: IO[bytes]) -> str:
        size = os.fstat(source.fileno()).st_size
        if size < LARGE_BYTES and len(content := source.read(size + 1)) == size:
            return self.add_bytes(content)
        draft = f"{self._large}/draft-{os.urandom(8).hex()}"
        try:
            _copy(source, draft)
            # The name is of what was stored, since the source may be changing.
            with open(draft, "rb") as stored:
                name = name_of(chunks(stored))
                if self._durable:
                    os.fsync(stored.fileno())
            os.rename(draft, f"{self._large}/{name}")
        finally:
            Path(draft).unlink(missing_ok=True)
        return name

    def take(self, path: str, *, unread: bool = False) -> str:
        """Adds a file of ours that nobody will write again. A large one is linked, not copied."""
        with open_file(path) as file:
            if os.fstat(file.fileno()).st_size < LARGE_BYTES:
                return self.add(file)
            name = UNREAD + os.urandom(16).hex() if unread else name_of(chunks(file))
        with suppress(FileExistsError):
            os.link(path, f"{self._large}/{name}")
        return name

    def open(self, name: str) -> IO[bytes]:
        if (content := self._packed(name)) is not None:
            return BytesIO(content)
        try:
            return open_file(f"{self._large}/{name}")
        except FileNotFoundError:
            raise self.damaged(name) from None

    def open_on_disk(self, name: str) -> IO[bytes]:
        """For a reader that needs a descriptor."""
        if not isinstance(file := self.open(name), BytesIO):
            return file
        made = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 (the caller closes it)
        made.write(file.getvalue())
        made.seek(0)
        return made

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, target: str, folder: int | None = None) -> None:
        """Makes the new file `target`, for its owner alone."""
        if (content := self._packed(name)) is None:
            with self.open(name) as source:
                return _copy(source, target, folder)
        made = os.open(target, NEW_FILE_FLAGS, 0o600, dir_fd=folder)
        try:
            while content:
                content = content[os.write(made, content) :]
        finally:
            os.close(made)

    def write_many(self, orders: list[unpacker.Order]) -> None:
        """As `write`, with each file's mode and time, for contents that are smaller than LARGE_BYTES."""
        self.flush()
        command = [sys.executable, "-IS", unpacker.__file__, f"{self.folder}/pack.sqlite3"]
        done = subprocess.run(command, input=marshal.dumps(orders), capture_output=True)
        if done.returncode:
            raise OSError(errno.EIO, f"the unpacker failed: {os.fsdecode(done.stderr[-200:])}")
        if done.stdout:
            code, number = map(int, done.stdout.split())
            name, path, *_ = orders[number]
            raise self.damaged(name) if code == errno.ENODATA else OSError(code, os.strerror(code), path)

    def has(self, name: str) -> bool:
        return self._packed(name) is not None or os.path.exists(f"{self._large}/{name}")

    def names(self) -> list[str]:
        return [name for (name,) in self._pack.execute("SELECT name FROM contents")] + os.listdir(self._large)

    def borrow(self, other: "Contents", names: Iterable[str]) -> None:
        """Takes from another store those of `names` that it has."""
        for name in names:
            if (content := other._packed(name)) is not None:
                self._put(name, content)
            elif other.has(name) and not self.has(name):
                with replacing(f"{self._large}/{name}") as draft:
                    other.write(name, draft)
        self.flush()

    def damaged(self, name: str) -> MurError:
        what = f"the record is damaged: content {name[:12]} in {self.folder} is missing or altered"
        return MurError("E-STO-003", what, "nothing was changed; the job's diff may still hold what you need")

    def flush(self) -> None:
        if self._pending:
            with self._pack:
                self._pack.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", self._pending.items())
            self._pending, self._pending_bytes = {}, 0

    def seen(self, tree: str) -> dict[str, Seen]:
        rows = self._pack.execute("SELECT * FROM seen WHERE tree = ?", (tree,))
        return {os.fsdecode(folder): Seen(*rest) for _, folder, *rest in rows}

    def has_seen(self, tree: str, folder: str) -> bool:
        query = "SELECT 1 FROM seen WHERE tree = ? AND folder = ?"
        return bool(self._pack.execute(query, (tree, os.fsencode(folder))).fetchone())

    def note_seen(self, tree: str, folders: dict[str, Seen | None]) -> None:
        """After the contents, which these rows vouch for."""
        self.flush()
        with self._pack:
            for folder, seen in folders.items():
                key = (tree, os.fsencode(folder))
                if seen:
                    self._pack.execute("REPLACE INTO seen VALUES (?, ?, ?, ?, ?, ?)", (*key, *seen))
                else:
                    self._pack.execute("DELETE FROM seen WHERE tree = ? AND folder = ?", key)

    def forget_seen(self, is_wanted: Callable[[str], bool]) -> set[str]:
        """Returns the listings that the trees which stay vouch for."""
        with self._pack:
            trees = self._pack.execute("SELECT DISTINCT tree FROM seen").fetchall()
            unwanted = (row for row in trees if not is_wanted(row[0]))
            self._pack.executemany("DELETE FROM seen WHERE tree = ?", unwanted)
        return {listing for (listing,) in self._pack.execute("SELECT listing FROM seen")}

    def keep_only(self, names: set[str]) -> None:
        with self._pack:
            self._pack.executemany("DELETE FROM contents WHERE name = ?", zip(set(self.names()) - names))
        for name in set(os.listdir(self._large)) - names:
            os.unlink(f"{self._large}/{name}")

    def _put(self, name: str, content: bytes) -> None:
        self._pending[name] = content
        self._pending_bytes += len(content) + 200
        if self._pending_bytes > _BATCH_BYTES:
            self.flush()

    def _packed(self, name: str) -> bytes | None:
        if name in self._pending:
            return self._pending[name]
        row = self._pack.execute("SELECT content FROM contents WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None


def projects_folder(home: Home) -> Path:
    return home.private / "projects"


def store_folder(home: Home, project: Path) -> Path:
    """Holds the project's contents, its spare copies, and a link to each folder whose records need them."""
    return projects_folder(home) / short_hash(project)


@contextmanager
def project_contents(home: Home, project: Path) -> Iterator[Contents]:
    """Nothing is collected while it is open. The lock lies beside the store, so that it outlives it."""
    folder = store_folder(home, project)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_suffix(".use"), shared=True), closing(Contents(folder)) as contents:
        yield contents
