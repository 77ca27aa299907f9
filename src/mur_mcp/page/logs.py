"""A log of any size, a window of coloured lines at a time. Offsets count the bytes on disk."""

import io
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Annotated, BinaryIO, NamedTuple, cast

from pydantic import Field
from rich.ansi import AnsiDecoder
from rich.color import Color
from rich.style import Style

from mur_mcp.page.changes import patch_of
from mur_mcp.page.shapes import Count, LogLine, LogSpan, LogWindow, SearchAnswer, Unchanged, Words
from mur_mcp.records.logs import CAP_BYTES, matches
from mur_mcp.records.text import inert, visible
from mur_mcp.runs.logs import Log, What
from mur_mcp.runs.supervisor import Supervisor

_WINDOW_BYTES = 48 * 1024
_WINDOW_LINES = 400
_LINES_ABOVE = 40
_MOST_MATCHES = 1000
_COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]{0,64}m)")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_EFFECTS = ("bold", "dim", "italic", "underline")


class _Source(NamedTuple):
    open: Callable[[], BinaryIO]
    stamp: str
    dropped: int
    # A diff is shown byte for byte. Any other log is shown as a terminal would have left it.
    exact: bool


async def read_window(
    supervisor: Supervisor,
    run: str,
    what: What,
    job: int | None = None,
    attempt: Count | None = None,
    file: str = "",
    start: Count | None = None,
    end: Count | None = None,
    around: Count | None = None,
    unless: Words = "",
) -> LogWindow | Unchanged:
    """The lines from `start`, or up to `end`, or `around` an offset, or else the last ones."""
    source = await _source(supervisor, run, what, job, attempt, file)
    if source.stamp == unless:
        return {"unchanged": True}
    return await supervisor.machine.in_thread(_window, source, start, end, around)


async def search(
    supervisor: Supervisor,
    run: str,
    what: What,
    find: Annotated[Words, Field(min_length=1)],
    job: int | None = None,
    attempt: Count | None = None,
    file: str = "",
    unless: Words = "",
) -> SearchAnswer | Unchanged:
    """The offsets of the first lines that show `find` in either case, and how many do."""
    source = await _source(supervisor, run, what, job, attempt, file)

    def look() -> SearchAnswer:
        with source.open() as opened:
            found = (offset for offset, _ in matches(opened, find, ignore_case=True))
            offsets = list(islice(found, _MOST_MATCHES))
            total = len(offsets) + sum(1 for _ in found)
        return {"offsets": offsets, "total": total, "dropped": source.dropped, "stamp": source.stamp}

    return {"unchanged": True} if source.stamp == unless else await supervisor.machine.in_thread(look)


def marked(text: str, effects: str = "") -> list[LogSpan]:
    """Each invisible character becomes a mark, in a span that tells it from text that looks like one."""
    if visible(text) == text:
        return [{"text": text, "effects": effects}] if text else []
    runs = groupby(text, lambda character: visible(character) != character)
    return [
        {"text": visible("".join(run)), "effects": "invisible" if hidden else effects} for hidden, run in runs
    ]


async def _source(
    supervisor: Supervisor, run: str, what: What, job: int | None, attempt: int | None, file: str
) -> _Source:
    """With `file`, that file's part of a diff."""
    if file:
        patch = await patch_of(supervisor, run, job, attempt, file)
        return _Source(partial(io.BytesIO, patch), str(hash(patch)), 0, exact=True)
    log = Log(supervisor.store, supervisor.store.run(run), job, what, attempt)
    return _Source(log.open, log.stamp(), log.facts.get("dropped_bytes", 0), exact=what == "diff")


def _window(source: _Source, start: int | None, end: int | None, around: int | None) -> LogWindow:
    with source.open() as file:
        size = file.seek(0, os.SEEK_END)
        end = size if end is None else min(end, size)
        if around is not None:
            start = _start_before(file, min(around, size), _WINDOW_BYTES // 4, _LINES_ABOVE, source.exact)
        elif start is None:
            start = _start_before(file, end, _WINDOW_BYTES, _WINDOW_LINES, source.exact)
        start = offset = min(start, end)
        number, decoder, lines = _line_number(file, start), AnsiDecoder(), list[LogLine]()
        for length, shown in _lines_from(file, start, end, source.exact):
            text = shown.decode(errors="backslashreplace" if source.exact else "replace").removesuffix("\n")
            spans = marked(text) if source.exact else _coloured(decoder, text)
            lines.append({"offset": offset, "number": number + len(lines), "spans": spans})
            offset += length
    return {
        "lines": lines,
        "start": start,
        "end": offset,
        "size": size,
        "dropped": source.dropped,
        "stamp": source.stamp,
    }


def _last_drawn(line: bytes, exact: bool) -> bytes:
    """Only this part of a line takes room in a window, however long a progress bar has made it."""
    return line if exact else line[line.rstrip(b"\r\n").rfind(b"\r") + 1 :]


def _start_before(file: BinaryIO, end: int, room: int, most_lines: int, exact: bool) -> int:
    first = file.seek(max(0, end - CAP_BYTES))
    data = file.read(end - first)
    start = len(data)
    for _ in range(most_lines):
        above = data.rfind(b"\n", 0, max(0, start - 1)) + 1
        if (size := len(_last_drawn(data[above:start], exact))) > room:
            # A line that fills a window alone is cut between characters.
            start -= len(data[-room:].lstrip(_CONTINUATION_BYTES)) * (start == len(data))
            break
        start, room = above, room - size
    return first + start


def _lines_from(file: BinaryIO, start: int, end: int, exact: bool) -> Iterator[tuple[int, bytes]]:
    """How many bytes each stands for, and those that show."""
    room = _WINDOW_BYTES
    file.seek(start)
    for line in islice(iter(lambda: file.readline(min(CAP_BYTES, end - file.tell())), b""), _WINDOW_LINES):
        shown = _last_drawn(line, exact)
        if len(shown) > room:
            if room == _WINDOW_BYTES:
                part = shown[:room].rstrip(_CONTINUATION_BYTES)[:-1] or shown[:room]
                yield len(line) - len(shown) + len(part), part
            return
        yield len(line), shown
        room -= len(shown)


def _line_number(file: BinaryIO, offset: int) -> int:
    file.seek(0)
    sizes = (min(1 << 20, offset - done) for done in range(0, offset, 1 << 20))
    return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def _coloured(decoder: AnsiDecoder, line: str) -> list[LogSpan]:
    """Of a terminal's codes only colours and effects are kept."""
    parts = _COLOUR_CODE.split(line.rstrip("\r"))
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
