"""A log of any size, a window of coloured lines at a time. Offsets count the bytes on disk."""

import os
import re
from itertools import islice
from typing import Annotated, BinaryIO, cast

from pydantic import Field
from rich.ansi import AnsiDecoder
from rich.color import Color
from rich.style import Style

from mur_mcp.page.shapes import Count, LogLine, LogSpan, LogWindow, SearchAnswer, Unchanged, Words
from mur_mcp.records.logs import lines_of, matches
from mur_mcp.records.text import inert
from mur_mcp.runs.logs import Log, What
from mur_mcp.runs.supervisor import Supervisor

_WINDOW_BYTES = 48 * 1024
_WINDOW_LINES = 400
_LINES_ABOVE = 40
_MOST_MATCHES = 1000
_COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]{0,64}m)")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_EFFECTS = ("bold", "dim", "italic", "underline")


async def read_window(
    supervisor: Supervisor,
    run: str,
    what: What,
    job: int | None = None,
    attempt: Count | None = None,
    start: Count | None = None,
    end: Count | None = None,
    around: Count | None = None,
    unless: Words = "",
) -> LogWindow | Unchanged:
    """The lines from `start`, or up to `end`, or `around` an offset, or else the last ones."""
    log = Log(supervisor.store, supervisor.store.run(run), job, what, attempt)
    if log.stamp() == unless:
        return {"unchanged": True}
    return await supervisor.machine.in_thread(_window, log, start, end, around)


async def search(
    supervisor: Supervisor,
    run: str,
    what: What,
    find: Annotated[Words, Field(min_length=1)],
    job: int | None = None,
    attempt: Count | None = None,
) -> SearchAnswer:
    """The offsets of the first lines that show `find` in either case, and how many do."""
    log = Log(supervisor.store, supervisor.store.run(run), job, what, attempt)

    def look() -> SearchAnswer:
        with log.open() as file:
            found = (offset for offset, _ in matches(file, find, ignore_case=True))
            offsets = list(islice(found, _MOST_MATCHES))
            return {"offsets": offsets, "total": len(offsets) + sum(1 for _ in found)}

    return await supervisor.machine.in_thread(look)


def _window(log: Log, start: int | None, end: int | None, around: int | None) -> LogWindow:
    stamp, dropped = log.stamp(), log.facts.get("dropped_bytes", 0)
    with log.open() as file:
        size = file.seek(0, os.SEEK_END)
        end = size if end is None else min(end, size)
        if around is not None:
            start = _start_before(file, min(around, size), _WINDOW_BYTES // 4, _LINES_ABOVE)
        start = _start_before(file, end, _WINDOW_BYTES, _WINDOW_LINES) if start is None else min(start, end)
        number = _line_number(file, start)
        decoder, lines, offset = AnsiDecoder(), list[LogLine](), start
        for line in _lines_from(file, start, end):
            lines.append({"offset": offset, "number": number + len(lines), "spans": _spans(decoder, line)})
            offset += len(line)
    return {"lines": lines, "start": start, "end": offset, "size": size, "dropped": dropped, "stamp": stamp}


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


def _spans(decoder: AnsiDecoder, line: bytes) -> list[LogSpan]:
    """The line as it was last drawn. Of a terminal's codes only colours and effects are kept."""
    last_drawn = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
    parts = _COLOUR_CODE.split(last_drawn)
    spans = []
    for code, text in zip(["", *parts[1::2]], map(inert, parts[::2]), strict=True):
        if code:
            decoder.decode_line(code)
        if text:
            spans.append(cast(LogSpan, {"text": text, **_look(decoder.style)}))
    return spans


def _look(style: Style) -> dict[str, str]:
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
