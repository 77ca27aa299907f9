"""A log of any size, a window of coloured lines at a time. Offsets count the bytes on disk."""

import io
import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rich.ansi import AnsiDecoder
from rich.color import Color
from rich.style import Style

from mur_mcp.errors import MurError
from mur_mcp.page.requests import Json, OfLog, ReadLog
from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import blocks, bytes_written, lines_of, open_record, shown
from mur_mcp.records.text import inert
from mur_mcp.runs.attempt_files import kept_file
from mur_mcp.runs.store import Store, job_folder

_WINDOW_BYTES = 48 * 1024
_WINDOW_LINES = 400
_LINES_ABOVE = 40
_MOST_MATCHES = 1000
_COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]{0,64}m)")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_EFFECTS = ("bold", "dim", "italic", "underline")


def locate(store: Store, request: OfLog) -> Path | None:
    """None while the file there is still an earlier attempt's."""
    run = store.run(request.run)
    if request.job is None:
        return JobFolder(run.folder).diff
    job = store.job(run, request.job)
    folder = job_folder(run.folder, job.job)
    latest = {"output": folder.result, "trace": folder.trace, "diff": folder.diff}[request.what]
    if request.what == "trace":
        return latest
    if request.attempt in (None, job.attempt):
        return latest if job.started else None
    if not 0 < (attempt := request.attempt or 0) < job.attempt:
        raise MurError("E-ARG-002", f"{job.label} has no attempt {attempt}", f"it has had {job.attempt}")
    kept = kept_file(folder, attempt, latest)
    # It is moved there only when the next attempt starts.
    return kept if kept.exists() or job.started else latest


def open_log(path: Path | None) -> BinaryIO:
    with suppress(FileNotFoundError):
        if path:
            return open_record(path)
    return io.BytesIO()


def stamp_of(path: Path | None) -> str:
    """Changes when the file does."""
    with suppress(OSError):
        if path:
            status = path.stat()
            return f"{status.st_ino}.{status.st_size}.{status.st_mtime_ns}"
    return "absent"


def read_window(path: Path | None, request: ReadLog) -> Json:
    if (stamp := stamp_of(path)) == request.unless:
        return {"unchanged": True}
    with open_log(path) as file:
        size = file.seek(0, os.SEEK_END)
        end = size if request.end is None else min(request.end, size)
        if request.around is not None:
            start = _start_before(file, min(request.around, size), _WINDOW_BYTES // 4, _LINES_ABOVE)
        elif request.start is not None:
            start = min(request.start, end)
        else:
            start = _start_before(file, end, _WINDOW_BYTES, _WINDOW_LINES)
        number = _line_number(file, start)
        decoder, lines, offset = AnsiDecoder(), list[Json](), start
        for line in _lines_from(file, start, end):
            lines.append({"offset": offset, "number": number + len(lines), "spans": _spans(decoder, line)})
            offset += len(line)
    dropped = max(0, bytes_written(path) - size) if path and stamp == stamp_of(path) else 0
    return {"lines": lines, "start": start, "end": offset, "size": size, "dropped": dropped, "stamp": stamp}


def search(path: Path | None, words: str) -> Json:
    """The offsets of the first lines that match, and how many do."""
    wanted, offsets, total = words.lower(), list[int](), 0
    with open_log(path) as file:
        for offset, data in blocks(file, 4 * len(words)):
            # Most blocks hold no terminal codes, and looking for them is the slow part.
            text = shown(data) if b"\x1b" in data or b"\r" in data else data.decode(errors="replace")
            if wanted not in (text := text.lower()):
                continue
            for line, seen in zip(lines_of(data), text.split("\n"), strict=False):
                if wanted in seen and (total := total + 1) <= _MOST_MATCHES:
                    # In a line longer than a window, the window must open at the match.
                    inside = line.lower().find(wanted.encode()) if len(line) > _WINDOW_BYTES // 2 else 0
                    offsets.append(offset + max(0, inside))
                offset += len(line)
    return {"offsets": offsets, "total": total}


def _start_before(file: BinaryIO, end: int, most_bytes: int, most_lines: int) -> int:
    start = file.seek(max(0, end - most_bytes))
    lines = list(lines_of(file.read(end - start)))
    if start and lines:
        lines = lines[1:] or [lines[0].lstrip(_CONTINUATION_BYTES)]
    return end - sum(map(len, lines[-most_lines:]))


def _lines_from(file: BinaryIO, start: int, end: int) -> list[bytes]:
    file.seek(start)
    lines = list(islice(lines_of(file.read(min(_WINDOW_BYTES, end - start))), _WINDOW_LINES))
    if lines and file.tell() < end and not lines[-1].endswith(b"\n"):
        # The last is left for the next window, unless it fills this one: then it ends between characters.
        return lines[:-1] or [lines[0].rstrip(_CONTINUATION_BYTES)[:-1] or lines[0]]
    return lines


def _line_number(file: BinaryIO, offset: int) -> int:
    file.seek(0)
    sizes = (min(1 << 20, offset - done) for done in range(0, offset, 1 << 20))
    return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def _spans(decoder: AnsiDecoder, line: bytes) -> list[Json]:
    """The line as it was last drawn. Of a terminal's codes only colours and effects are kept."""
    last_drawn = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
    parts = _COLOUR_CODE.split(last_drawn)
    spans = []
    for code, text in zip(["", *parts[1::2]], map(inert, parts[::2]), strict=True):
        if code:
            decoder.decode_line(code)
        if text:
            spans.append({"text": text, **_look(decoder.style)})
    return spans


def _look(style: Style) -> Json:
    if not style:
        return {}
    effects = " ".join(effect for effect in _EFFECTS if getattr(style, effect))
    look = {"colour": _colour(style.color), "ground": _colour(style.bgcolor), "effects": effects}
    return {name: value for name, value in look.items() if value}


def _colour(colour: Color | None) -> str | None:
    """As CSS. The theme chooses the first sixteen."""
    if not colour or colour.is_default:
        return None
    if colour.number is not None and colour.number < 16:
        return f"var(--ansi-{colour.number % 8})"
    return colour.get_truecolor().hex
