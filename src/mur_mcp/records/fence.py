"""Showing a job's text without letting it act as ours, or on a terminal."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2048}(\x07|\x1b\\)|[ -/]*[0-~])")
_OVERDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Without colour codes, and with control and direction characters replaced."""
    return _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def on_screen(text: str) -> str:
    """A program's output, inert, with a line that it redrew in its last form alone."""
    if "\r" in text:
        text = _OVERDRAWN.sub("", _ESCAPE_SEQUENCE.sub("", text)).replace("\r", "")
    return inert(text)


def one_line(text: str, size: int) -> str:
    line = " ".join(inert(text[: size * 4]).split())
    return line if len(line) <= size else f"{line[: size - 1]}…"


def fenced(text: str) -> str:
    """Inside a fence longer than any that the text holds."""
    body = inert(text)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return "\n".join([fence, *([body.removesuffix("\n")] if body else []), fence])
