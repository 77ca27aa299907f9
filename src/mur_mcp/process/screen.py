"""A terminal's screen: from what a program writes, the text that a person would see."""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any

import pyte
from pyte import graphics
from pyte.screens import Char, StaticDefaultDict

from mur_mcp.process.process import COLUMNS, ROWS

# A whole control sequence or string, and the start of one whose end is yet to come.
_SEQUENCE = re.compile(
    r"(\x1b(?:\[[0-?]*[ -/]*[@-~]|[]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-OQ-WYZ\\`-~]))"
)
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,64}[ -/]?|[]PX^_][^\x07\x1b]{0,65536}\x1b?|[ -/]?)\Z")
# pyte would print the parameters of any other.
_UNDERSTOOD = re.compile(r"\x1b(\[\??[0-9;]*[@-~]|[78DEHMc])")
_DRAWS = re.compile(r"\x1b(?!\[[0-9;]*m)|\r(?!\n|\Z)|\x08")
_OTHER_SCREEN = re.compile(r"\x1b\[\?(?:1049|1047|47)([hl])")
_ALIASES = {"\x1b[s": "\x1b7", "\x1b[u": "\x1b8"}
# Questions that pyte leaves unanswered: the terminal's model, its size and its colours.
_ANSWERS = {
    r"\[>0?c": "[>0;0;0c",
    r"\[18t": f"[8;{ROWS};{COLUMNS}t",
    r"\]10;\?.*": "]10;rgb:ffff/ffff/ffff\x1b\\",
    r"\]11;\?.*": "]11;rgb:0000/0000/0000\x1b\\",
}
_COLOURS = {name: str(code) for code, name in (graphics.FG_ANSI | graphics.FG_AIXTERM).items()}
_APPLICATION_KEYS = 1 << 5


class _Row(StaticDefaultDict[int, Char]):
    # Its text goes on in the next row.
    wrapped = False


class Screen(pyte.Screen):
    """Hands each line that scrolls off the top to `on_scroll`, and sends its answers to `reply`.

    Text comes out with colour codes alone. A line that the screen's edge broke comes out whole.
    """

    def __init__(self, on_scroll: Callable[[str], object], reply: Callable[[bytes], object]) -> None:
        super().__init__(COLUMNS, ROWS)
        self._on_scroll, self._reply = on_scroll, reply
        self.buffer = self._blank()
        self._stream = pyte.Stream(self)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting = self._last = ""
        self._drawing = False
        # The usual screen and its cursor, while a program has the other one.
        self._covered: tuple[Any, tuple[int, int]] | None = None

    @property
    def is_full_screen(self) -> bool:
        return self._covered is not None

    def keys(self, typed: str) -> str:
        """A program may have asked for the other codes of the arrow keys."""
        return re.sub(r"\x1b\[(?=[A-DFH])", "\x1bO", typed) if _APPLICATION_KEYS in self.mode else typed

    def feed(self, data: bytes) -> None:
        """Plain lines wait for `flush`, which passes a flood of them by the emulator: that is slow."""
        text = self._decoder.decode(data)
        self._waiting += text
        if _DRAWS.search(text) or len(self._waiting) > 1 << 18:
            self.flush()

    def flush(self) -> None:
        end = unfinished.start() if (unfinished := _UNFINISHED.search(self._waiting)) else len(self._waiting)
        text, self._waiting = self._waiting[:end], self._waiting[end:]
        lines = text.split("\r\n")
        if len(lines) > 3 * ROWS and not (self._covered or self.margins or _DRAWS.search(text)):
            self._emulate("\r\n".join([*lines[:ROWS], ""]))
            self._on_scroll(self.text() + "\n".join([*lines[ROWS:-ROWS], ""]))
            self.buffer, text = self._blank(), "\r\n".join(lines[-ROWS:])
            self.cursor_position()
        self._emulate(text)

    def text(self) -> str:
        """As far down as there is anything, or the cursor."""
        rows = [self._rendered(number) for number in range(ROWS)]
        last = max(number for number in range(ROWS) if rows[number].strip() or number == self.cursor.y)
        return "".join(rows[: last + 1]).removesuffix("\n")

    def _emulate(self, text: str) -> None:
        for number, part in enumerate(_SEQUENCE.split(text)):
            # pyte raises these for parameters that it does not expect.
            with suppress(TypeError, ValueError, UnboundLocalError):
                if number % 2:
                    self._control(_ALIASES.get(part, part))
                else:
                    self._stream.feed(re.sub("[\x1b\x80-\x9f]", "", part))

    def _control(self, sequence: str) -> None:
        if switch := _OTHER_SCREEN.fullmatch(sequence):
            if switch[1] == "h" and not self._covered:
                self._covered, self.buffer = (self.buffer, (self.cursor.x, self.cursor.y)), self._blank()
            elif switch[1] == "l" and self._covered:
                (self.buffer, (self.cursor.x, self.cursor.y)), self._covered = self._covered, None
        elif counted := re.fullmatch(r"\x1b\[(\d*)([STb])", sequence):  # xterm's, which pyte lacks
            self._repeat(counted[2], min(int(counted[1] or 1), COLUMNS))
        elif answers := [answer for asked, answer in _ANSWERS.items() if re.fullmatch(asked, sequence[1:])]:
            self.write_process_input(f"\x1b{answers[0]}")
        elif _UNDERSTOOD.fullmatch(sequence):
            self._stream.feed(sequence)

    def _repeat(self, verb: str, count: int) -> None:
        if verb == "b":
            self.draw(self._last * count)
            return
        row, (top, bottom) = self.cursor.y, self.margins or (0, ROWS - 1)
        self.cursor.y, step = (bottom, self.index) if verb == "S" else (top, self.reverse_index)
        for _ in range(count):
            step()
        self.cursor.y = row

    def _blank(self) -> Any:
        return defaultdict(lambda: _Row(Char(" ")))

    def _rendered(self, number: int) -> str:
        row: Any = self.buffer[number]
        cells = [row[column] for column in range(max(row, default=-1) + 1)]
        kept = COLUMNS if row.wrapped else self.cursor.x if number == self.cursor.y else 0
        while len(cells) > kept and cells[-1].data == " ":
            cells.pop()
        runs = ((style, "".join(cell.data for cell in run)) for style, run in groupby(cells, _style))
        return "".join(f"\x1b[{style}m{text}\x1b[m" if style else text for style, text in runs) + "\n" * (
            not row.wrapped
        )

    # The rest overrides pyte.

    def draw(self, data: str) -> None:
        self._drawing, self._last = True, data[-1:]
        # pyte drops all that follows a character of no width, such as an emoji's joiner.
        for part in [data] if data.isascii() and data.isprintable() else data:
            super().draw(part)
        self._drawing = False

    def linefeed(self) -> None:
        self.buffer[self.cursor.y].wrapped = self._drawing  # type: ignore[attr-defined]
        super().linefeed()

    def index(self) -> None:
        top, bottom = self.margins or (0, ROWS - 1)
        if self.cursor.y == bottom and not (top or self._covered):
            self._on_scroll(self._rendered(0))
        super().index()

    def delete_lines(self, count: int | None = None) -> None:
        # pyte does not move up a row that was never touched.
        for number in range(ROWS):
            self.buffer[number]
        super().delete_lines(count)

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        self.buffer[self.cursor.y].wrapped = False  # type: ignore[attr-defined]
        super().erase_in_line(how)

    def erase_in_display(self, how: int = 0, *_: Any, **__: Any) -> None:
        for number in {0: range(self.cursor.y + 1, ROWS), 1: range(self.cursor.y), 2: range(ROWS)}.get(
            how, ()
        ):
            self.buffer.pop(number, None)
        if how < 2:
            self.erase_in_line(how)

    def save_cursor(self) -> None:
        self.savepoints.clear()
        super().save_cursor()

    def restore_cursor(self) -> None:
        super().restore_cursor()
        self.save_cursor()

    def write_process_input(self, data: str) -> None:
        self._reply(data.encode())


def _style(cell: Char) -> str:
    colour = (
        ""
        if cell.fg == "default"
        else _COLOURS.get(cell.fg) or "38;2;{};{};{}".format(*bytes.fromhex(cell.fg))
    )
    return ";".join(filter(None, ("1" * cell.bold, "4" * cell.underscore, "7" * cell.reverse, colour)))
