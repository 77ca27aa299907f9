"""A log on disk that keeps its head and tail, however much is written."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from mur_mcp.records.fence import on_screen
from mur_mcp.records.reading import open_record

CAP_BYTES = 16 << 20
KEPT_BYTES = 4 << 20  # of the head, and at least as much of the tail

_MARK = b"\n[mur-mcp: %d bytes dropped here]\n"


class OutputLog:
    """Takes a stream of any length. Past CAP_BYTES the middle is dropped, and a mark says so."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.total = 0
        self._size = 0
        # Sees all that is written.
        self.observer: Callable[[bytes], None] | None = None
        self._file = path.open("w+b", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self._size == CAP_BYTES:
                self._drop_the_middle()
            elif self._size <= 2 * KEPT_BYTES < self._size + len(rest):
                # From this size on the count is believed, so an earlier log's must go.
                dropped_count_file(self.path).unlink(missing_ok=True)
            written = os.pwrite(self._file.fileno(), rest[: CAP_BYTES - self._size], self._size)
            self._size += written
            self.total += written
            rest = rest[written:]
        if self.observer:
            self.observer(data)

    def write_text(self, text: str) -> None:
        self.write(text.encode(errors="replace"))

    def clear(self) -> None:
        self._file.truncate(0)
        self.total = self._size = 0

    def head(self, size: int) -> str:
        return os.pread(self._file.fileno(), size, 0).decode(errors="replace")

    def tail(self, size: int) -> str:
        return os.pread(self._file.fileno(), size, max(0, self._size - size)).decode(errors="replace")

    def clipped(self, size: int) -> str:
        """All of it, or its two ends and where to read the rest."""
        if self.total <= size:
            return on_screen(self.head(size))
        gap = f"\n[… {self.total - size} bytes left out; the full log is {self.path} …]\n"
        return on_screen(self.head(size // 4) + gap + self.tail(size - size // 4))

    def _drop_the_middle(self) -> None:
        descriptor = self._file.fileno()
        rest = _MARK % (self.total - 2 * KEPT_BYTES) + os.pread(
            descriptor, KEPT_BYTES, self._size - KEPT_BYTES
        )
        self._size = KEPT_BYTES + os.pwrite(descriptor, rest, KEPT_BYTES)
        self._file.truncate(self._size)
        dropped_count_file(self.path).write_bytes(b"%d" % (self.total - self._size))


def dropped_count_file(log: Path) -> Path:
    """The count is kept beside the log, since a job can print anything in it, our mark included."""
    return log.with_name(f"{log.name}.dropped")


def bytes_written(path: Path) -> int:
    """How much a log that may still be open was given, the dropped bytes included."""
    size = 0
    with suppress(OSError, ValueError):
        with open_record(path) as file:
            size = file.seek(0, os.SEEK_END)
        if size > 2 * KEPT_BYTES:
            size += int(dropped_count_file(path).read_bytes())
    return size
