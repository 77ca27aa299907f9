"""Text for a reply: a job's words made inert, so they cannot pass for ours, and cut to fit."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2048}(\x07|\x1b\\)|[ -/]*[0-~])")
_OVERDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_UNUSUAL = re.compile(r"[^\t\n -~]")
# Letters and marks that draw nothing: fillers and variation selectors.
_BLANK = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0d\uffa0\U000e0100-\U000e01ef]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Without colour codes, and with control and direction characters replaced."""
    return _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def on_screen(text: str) -> str:
    """A program's output, inert, with a line that it redrew in its last form alone."""
    if "\r" in text:
        text = _OVERDRAWN.sub("", _ESCAPE_SEQUENCE.sub("", text)).replace("\r", "")
    return inert(text)


def visible(text: str) -> str:
    """With a mark for each character that would hide or reorder text, for what a person must review."""
    return _UNUSUAL.sub(lambda found: _mark(found[0]), text)


def _mark(character: str) -> str:
    if character < " ":
        return chr(0x2400 + ord(character))
    hidden = not character.isprintable() or _BLANK.match(character)
    return f"<U+{ord(character):04X}>" if hidden else character


def one_line(text: str, size: int) -> str:
    line = " ".join(inert(text[: size * 4]).split())
    return line if len(line) <= size else f"{line[: size - 1]}…"


def fenced(text: str) -> str:
    """Inside a fence longer than any that the text holds."""
    body = inert(text)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return "\n".join([fence, *([body.removesuffix("\n")] if body else []), fence])


REPLY_BYTES = 8000


def json_size(value: object) -> int:
    """As the most wasteful encoder would write it, with everything outside ASCII escaped."""
    return len(json.dumps(value))


def reply_size(text: str) -> int:
    """What a job's text takes in the larger of a reply's two forms."""
    return max(json_size(text), len(fenced(text).encode()))


def head_within(text: str, size: int) -> str:
    while json_size(text) > size:
        text = f"{text[: len(text) * 3 // 4 - 1]}…"
    return text


def tail_within(text: str, size: int) -> str:
    while json_size(text) > size:
        text = text[len(text) // 4 + 1 :]
    return text


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def short_line(text: str | None, chars: int, size: int | None = None) -> str | None:
    return text and head_within(one_line(text, chars), size or chars)


def fitting_items(items: Sequence[str], size: int, chars: int = 200, noun: str = "") -> list[str]:
    """The first of them, each on one line, and a count of the rest."""
    shown: list[str] = []
    for item in items:
        line = head_within(one_line(item, chars), size - 100)
        if json_size([*shown, line]) > size - 40:
            return [*shown, f"… and {len(items) - len(shown)} more {noun}".rstrip()]
        shown.append(line)
    return shown


def fitting_warnings(warnings: Sequence[str], size: int) -> list[str]:
    return fitting_items(warnings, size, 700, "warnings")


def without_blanks(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
