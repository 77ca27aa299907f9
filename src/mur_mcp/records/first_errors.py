"""The lines of a failed job's log that say what first went wrong. Its end often holds only a summary."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mur_mcp.records.logs import blocks, lines_of, open_record, shown
from mur_mcp.records.text import one_line

# Status reads this on the event loop, for every failed job that it shows.
_SEARCHED_BYTES = 2 << 20
_HINT = re.compile("rror|ERR|FAIL|panic|fatal|undefined|\\.go:|E   |●".encode())
_SHOWN_CHARS = 200
_ERROR = re.compile(
    "|".join(
        [
            r"\S+:\d+(:\d+)?: (fatal )?error\b",  # gcc, clang, javac, mypy
            r".*: undefined reference to ",  # ld
            r"\S+(\(\d+,\d+\):|:\d+:\d+ -) error TS\d+",  # tsc
            r"error(\[\w+\])?: |thread '.*panicked at ",  # cargo
            r"E {3,}(?!Use -v)\w|FAILED |ERROR[ :]|FAIL: ",  # pytest, unittest
            r"[\w.]*(Error|Exception)(: | \[)",  # Python, Node, Java
            r" +● (?!Console)",  # jest
            r" *--- FAIL: |panic: |\S+\.go:\d+:\d+: ",  # go
            r"fatal: |npm (ERR!|error) |\[ERROR\] ",  # git, npm, Maven
        ]
    )
)
# These tools give the place, or the message, on the next line.
_SEQUEL = re.compile(r" *--> \S+| +\S+\.go:\d+: ")


class FoundError(NamedTuple):
    """A line that reports an error, and the byte at which it starts."""

    offset: int
    text: str


def first_errors(path: Path, most: int = 3) -> list[FoundError]:
    found: dict[str, FoundError] = {}
    with suppress(OSError), open_record(path) as file:
        for error in _errors_in(file):
            if found.setdefault(error.text, error) and len(found) == most:
                break
    return list(found.values())


def _errors_in(file: BinaryIO) -> Iterator[FoundError]:
    for offset, data in takewhile(lambda block: block[0] < _SEARCHED_BYTES, blocks(file)):
        for line, following in pairwise([*lines_of(data), b""]) if _HINT.search(data) else ():
            if _HINT.search(line) and _ERROR.match(text := shown(line[:2000])):
                if _SEQUEL.match(sequel := shown(following[:2000])) or text.startswith("thread '"):
                    text += sequel
                yield FoundError(offset, one_line(text, _SHOWN_CHARS))
            offset += len(line)
