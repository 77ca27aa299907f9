"""Logs on disk: written under a cap, and read as a terminal would show them, in bounded memory."""

import codecs
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NotRequired, Self, TypedDict

from mur_mcp.records.text import on_screen, reply_size

CAP_BYTES = 16 << 20
KEPT_BYTES = 4 << 20  # of the head, and at least as much of the tail

_MARK = b"\n[mur-mcp: %d bytes dropped here]\n"


# How text is made safe to show: as a terminal would, or for a diff, with nothing hidden.
Render = Callable[[str], str]


class OutputLog:
    """Takes a stream of any length. Past CAP_BYTES the middle is dropped, and a mark says so."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.total = 0
        self._size = 0
        # Is given each piece as it is written.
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
                # Readers use the count beside a log of this size, so an earlier log's must go.
                dropped_count_file(self.path).unlink(missing_ok=True)
            written = os.pwrite(self._file.fileno(), rest[: CAP_BYTES - self._size], self._size)
            self._size += written
            self.total += written
            rest = rest[written:]
        if self.observer:
            self.observer(data)

    def write_text(self, text: str) -> None:
        self.write(text.encode(errors="replace"))

    def show(self, screen: bytes) -> None:
        """Puts a terminal's live screen after what was written. The next `show` or `write` overwrites it."""
        os.pwrite(self._file.fileno(), screen, self._size)
        self._file.truncate(self._size + len(screen))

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


_BLOCK_BYTES = 256 * 1024
# A line longer than a block is read in pieces, which overlap so that no match falls between two.
_OVERLAP_BYTES = 4096
_LINE_CHARS = 500
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Page(TypedDict):
    """A part of a log. Offsets and sizes count the bytes on disk."""

    text: str
    next_offset: NotRequired[int]
    omitted_bytes: NotRequired[int]


def open_record(path: Path) -> BinaryIO:
    """Where only Landlock confines a job, it can take away our permission to read its records."""
    with suppress(PermissionError):
        return path.open("rb")
    for part in (*reversed(path.parents), path):
        if not os.access(part, os.R_OK | (0 if part == path else os.X_OK)):
            with suppress(OSError):
                part.chmod(part.stat().st_mode | (stat.S_IRUSR if part == path else stat.S_IRWXU))
    return path.open("rb")


def shown(data: bytes, render: Render = on_screen) -> str:
    return render(data.decode(errors="replace"))


def read_tail(path: Path, size: int, start: int = 0) -> tuple[str, int]:
    """As much of the end, past `start`, as takes `size` in a reply, and how many bytes that stands for."""
    try:
        with open_record(path) as file:
            total = max(start, file.seek(0, os.SEEK_END))
            data = _read(file, max(start, total - size), total)
            if b"\r" in data:  # a progress bar takes far more room on disk than in the reply
                data = _read(file, max(start, total - max(size, _BLOCK_BYTES)), total)
    except OSError:
        return "", 0
    return _end_within(data, size, whole=len(data) == total - start)


def read_page(
    file: BinaryIO,
    size: int,
    *,
    tail: int | None = None,
    grep: str | None = None,
    growing: bool = False,
    render: Render = on_screen,
) -> Page:
    """From the file's position on, at most `size` in a reply. A `growing` log may end inside a character."""
    if tail is not None:
        return _last_lines(file, size, tail, grep, render)
    if grep:
        return page_of_lines(matches(file, grep, render=render), size)
    return _next_page(file, size, growing, render)


def shown_blocks(file: BinaryIO) -> Iterator[str]:
    """All of it from the file's position on."""
    return map(on_screen, codecs.iterdecode((data for _, data in blocks(file)), "utf-8", "replace"))


def matches(
    file: BinaryIO, grep: str, *, ignore_case: bool = False, render: Render = on_screen
) -> Iterator[tuple[int, str]]:
    """The offset and text of each line that shows `grep`, from the file's position on."""
    fold = str.casefold if ignore_case else str
    wanted = fold(grep)
    for offset, data in blocks(file, _OVERLAP_BYTES):
        if wanted in fold(shown(data, render)):
            for line in lines_of(data):
                if wanted in fold(text := shown(line, render)):
                    # A reader that opens a very long line at its start would not reach the match.
                    inside = line.lower().find(grep.encode().lower()) if len(line) > _OVERLAP_BYTES else 0
                    yield offset + max(0, inside), _around(text, grep)
                offset += len(line)


def blocks(file: BinaryIO, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each with its offset. They end between lines where they can, and where the file ended at the start."""
    start, total = file.tell(), file.seek(0, os.SEEK_END)
    while data := _read(file, start, min(total, start + _BLOCK_BYTES)):
        whole = len(data) if start + len(data) == total else data.rfind(b"\n") + 1
        yield start, data[: whole or None]
        start += whole or max(1, len(data) - overlap)


def ends_of(file: BinaryIO, size: int) -> list[tuple[int, bytes]]:
    """Its first and last `size` bytes, each with its offset, or all of it if they meet."""
    if (total := file.seek(0, os.SEEK_END)) <= 2 * size:
        return [(0, _read(file, 0, total))]
    tail = _read(file, total - size, total).partition(b"\n")[2]
    return [(0, _read(file, 0, size)), (total - len(tail), tail)]


def lines_of(data: bytes) -> Iterator[bytes]:
    """Unlike splitlines, it does not end one at a carriage return."""
    return iter(io.BytesIO(data))


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _end_within(data: bytes, size: int, *, whole: bool, render: Render = on_screen) -> tuple[str, int]:
    while True:
        data = data if whole else data.lstrip(_CONTINUATION_BYTES)
        if len(text := shown(data, render)) <= size + 16 and reply_size(text) <= size + 16:
            return text, len(data)
        data, whole = data[len(data) // 8 + 1 :], False


def _next_page(file: BinaryIO, size: int, growing: bool, render: Render) -> Page:
    start, total = file.tell(), file.seek(0, os.SEEK_END)
    data = _read(file, start, start + size)
    if b"\r" in data:
        data = _read(file, start, start + _BLOCK_BYTES)
    while True:
        last = start + len(data) >= total
        # A page ends between characters, and between lines where it can.
        if not last and (cut := data.rfind(b"\n") + 1) > len(data) // 2:
            data = data[:cut]
        decoded, used = codecs.utf_8_decode(data, "replace", last and not growing)
        if len(text := render(decoded)) <= size and reply_size(text) <= size:
            return {"text": text} if last else {"text": text, "next_offset": start + used}
        data = data[: len(data) * 7 // 8]


def _around(line: str, grep: str) -> str:
    """A long line is cut down to the part with the match."""
    if len(line) <= _LINE_CHARS + len(grep):
        return line
    start = max(0, line.find(grep) - _LINE_CHARS // 2)
    return "…" * bool(start) + line[start : start + _LINE_CHARS + len(grep)].rstrip("\n") + "…\n"


def page_of_lines(lines: Iterable[tuple[int, str]], size: int) -> Page:
    """As many as fit, and the offset of the next."""
    text = ""
    for offset, line in lines:
        if text and reply_size(text + line) > size:
            return {"text": text, "next_offset": offset}
        while reply_size(line) > size:
            line = f"{line[: len(line) * 3 // 4]}…\n"
        text += line
    return {"text": text}


def _last_lines(file: BinaryIO, size: int, count: int, grep: str | None, render: Render) -> Page:
    spans = [(start, start + len(data)) for start, data in blocks(file, _OVERLAP_BYTES if grep else 0)]
    kept, wanted = b"", 0
    for data in (_read(file, *span) for span in reversed(spans)):
        if grep:
            lines = io.StringIO(text, newline="\n") if grep in (text := shown(data, render)) else ()
            data = "".join(_around(line, grep) for line in lines if grep in line).encode()
        # The newline that ends the last line starts no other.
        count += not wanted and data.endswith(b"\n")
        if (here := data.count(b"\n")) >= count:
            data = data[len(data.rsplit(b"\n", count)[0]) + 1 :]
        kept, wanted, count = (data + kept)[-max(size, _BLOCK_BYTES) :], wanted + len(data), count - here
        if count <= 0:
            break
    text, used = _end_within(kept, size, whole=len(kept) == wanted, render=render)
    return {"text": text, "omitted_bytes": wanted - used} if used < wanted else {"text": text}
