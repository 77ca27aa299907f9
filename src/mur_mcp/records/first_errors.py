"""The lines of a failed job's log that made it fail.

Tests that pass log errors on purpose, so a line is trusted by who wrote it: first a test runner's report of a
failure, then a compiler's diagnostic, and else the last error that no passing verdict follows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from mur_mcp.records.logs import ends_of, lines_of, open_record, shown
from mur_mcp.records.text import one_line

_MOST_SHOWN, _SHOWN_CHARS = 3, 240
# The search runs on the event loop, so each of its parts is bounded.
_SEARCHED_BYTES, _LINE_BYTES, _MOST_REPORTS, _REPORT_LINES = 256 << 10, 600, 300, 2000
_HINT = re.compile(rb"(?i)error|err!|fail|panic|fatal|undefined|\.go:|not |no such|\*\*\*|\xe2\x97\x8f|___")

# What concurrently, pnpm, turbo, docker compose and docker build put before each line of a tool.
_RUNNER = re.compile(
    r"\[(?!ERROR|INFO|WARN)[\w@/:.-]{1,40}\] ?|[\w@/.-]{1,60}[ :](test|build|lint|check|typecheck)[\w:-]*: ?"
    r"|[\w.-]{1,40}[-_]\d+ +\| ?|#\d+ \d+\.\d+ "
)
_EXCEPTION = r"[\w.$]*(?:Error|Exception|Exit)(?: \[\w+\])?(?:: .*|$)"
_PASSED = re.compile(r"OK( \(|$)|ok\s|PASS\b|test result: ok|.*\b\d+ passed|.*BUILD SUCCESS| *\d+ passing")
_DIAGNOSTIC = re.compile(
    r"\s*("
    r"\S+:\d+(:\d+)?: (fatal )?error\b"  # gcc, clang, javac, mypy
    r"|\S+: undefined reference to "  # ld
    r"|\S+(\(\d+,\d+\):|:\d+:\d+ -) error TS\d+"  # tsc
    r"|\S+\.go:\d+:\d+: "
    r"|\[ERROR\] \S+:\[\d+,\d+\] "  # Maven's javac
    r")"
)
_LAST_WORD = re.compile(
    rf"\s*({_EXCEPTION}|(?i:error|fatal)(\[\w+\])?[: ]|\[ERROR\] \w|panic: |thread '.*panicked at "
    r"|npm (ERR!|error) \w"
    r"|g?make(\[\d+\])?: \*\*\* \w|\S+: (.*: )?(command not found|not found|No such file or directory)$)"
)
# These say only that something inside failed, or where to read more.
_WRAPPER = re.compile(
    r".*(ERR_PNPM_RECURSIVE|Command failed with exit code|test failed, to rerun|could not compile|\[Help 1\]"
    r"|(Re-run|re-run) Maven|For more information about)"
    r"|npm \S+ (A complete log|Lifecycle|code |path |workspace |location |command |errno |syscall )"
)


class FoundError(NamedTuple):
    """A line that reports an error, and the byte at which it starts."""

    offset: int
    text: str


class Diagnosis(NamedTuple):
    """Two logs have one `cause` if their tests, whatever their names, failed alike at the same places."""

    errors: list[FoundError]
    cause: str | None = None


def diagnose(path: Path) -> Diagnosis:
    offsets, lines = _read(path)
    for opening, explain in _TEST_REPORTS:
        starts = [(n, found) for n, line in enumerate(lines) if (found := opening.match(line))]
        causes: dict[str, FoundError] = {}
        explained = 0
        for (n, found), (end, _) in islice(pairwise([*starts, (len(lines), None)]), _MOST_REPORTS):
            assert found
            if cause := explain(found, lines[n + 1 : min(end, n + _REPORT_LINES)], lines[max(0, n - 20) : n]):
                explained += 1
                text = cause if found["name"] in cause else f"{one_line(found['name'], 90)} — {cause}"
                causes.setdefault(re.sub("0x[0-9a-f]+", "", cause), FoundError(offsets[n], text))
        if causes:
            every = "\n".join(sorted(causes)) if explained == len(starts) else None
            return Diagnosis(_first(causes.values()), every)
    since = next((n + 1 for n in reversed(range(len(lines))) if _PASSED.match(lines[n])), 0)
    for candidates in (_diagnostics(lines, since), _last_word(lines, since), _diagnostics(lines, 0)):
        if errors := _first(FoundError(offsets[n], text) for n, text in candidates):
            return Diagnosis(errors)
    return Diagnosis([])


def first_errors(path: Path) -> list[FoundError]:
    return diagnose(path).errors


def _read(path: Path) -> tuple[list[int], list[str]]:
    """The offset and text of each line near the log's two ends, less what a runner put before it."""
    offsets, lines = [], []
    with suppress(OSError), open_record(path) as file:
        for offset, data in ends_of(file, _SEARCHED_BYTES):
            for line in lines_of(data) if _HINT.search(data) else ():
                if line.strip():
                    text = shown(line[:_LINE_BYTES]).rstrip()
                    offsets.append(offset)
                    lines.append(text[runner.end() :] if (runner := _RUNNER.match(text)) else text)
                offset += len(line)
    return offsets, lines


def _first(errors: Iterable[FoundError]) -> list[FoundError]:
    distinct: dict[str, FoundError] = {}
    for offset, text in islice(errors, _MOST_REPORTS):
        distinct.setdefault(text, FoundError(offset, one_line(text, _SHOWN_CHARS)))
    return list(distinct.values())[:_MOST_SHOWN]


def _diagnostics(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    for n in range(start, len(lines)):
        following = lines[n + 1] if n + 1 < len(lines) else ""
        if _DIAGNOSTIC.match(lines[n]):
            yield n, " ".join([lines[n], *_every(r"(?:\[ERROR\])? +(symbol: .*)", [following])])
        elif following.lstrip().startswith("--> ") and not lines[n].startswith("warning"):  # rustc, ruff
            yield n, lines[n] + following


def _last_word(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    found = [
        n for n in range(start, len(lines)) if _LAST_WORD.match(lines[n]) and not _WRAPPER.match(lines[n])
    ]
    if found:
        # npm explains at length, and begins with the cause.
        n = next(n for n in found if lines[n][:4] == "npm ") if lines[found[-1]][:4] == "npm " else found[-1]
        yield n, " ".join(lines[n : n + 1 + lines[n].startswith("thread '")])


def _every(pattern: str, lines: Iterable[str]) -> list[str]:
    """The groups of each line that matches, joined as in `file:line`."""
    return [":".join(filter(None, found.groups())) for line in lines if (found := re.match(pattern, line))]


def _at(places: Sequence[str], messages: Sequence[str]) -> str:
    return ": ".join([*places, " ".join(messages)]) if messages else ""


_PYTHON_FRAME = r'E? +File "(.*)", line (\d+)'


def _pytest(_: re.Match[str], report: list[str], __: list[str]) -> str:
    report = list(takewhile(lambda line: not re.match("-{3,} Captured |={3,} ", line), report))
    said = _every(r"E +(.+)", report)
    places = _every(_PYTHON_FRAME, (line for line in report if line.startswith("E ")))
    places = places or _every(r"(\S+:\d+)(?:: (?:in )?[\w<>.]+)?$", report)
    return _at(places[-1:], _every(f"({_EXCEPTION})", said)[-1:] or said[:1])


def _unittest(_: re.Match[str], report: list[str], before: list[str]) -> str:
    report = list(takewhile(lambda line: not re.match(r"={70}|Ran \d+ test", line), report))
    frames = [n for n, line in enumerate(report) if re.match(_PYTHON_FRAME, line)]
    if not (frames and before and before[-1].startswith("=" * 70)):
        return ""
    return _at(_every(_PYTHON_FRAME, [report[frames[-1]]]), _every(r"(\S.*)", report[frames[-1] :])[:1])


def _javascript(_: re.Match[str], report: list[str], __: list[str]) -> str:
    places = _every(r" +(?:at|❯) (?:.*[ (])?([^ (]+:\d+):\d+\)?$", report)
    values = _every(r" +((?:Expected|Received)[\w ]*: .*)", report)[:2]
    own = [place for place in places if "node_modules" not in place and not place.startswith("node:")]
    return _at(own[:1], values or _every(r" *(\S.*)", report)[:1])


def _cargo(opening: re.Match[str], report: list[str], _: list[str]) -> str:
    for n, line in enumerate(report):
        if place := _every(r"thread .* panicked at (.*):$", [line]):
            return _at(place, [*report[n + 1 : n + 2], *_every(r" +((?:left|right): .*)", report[n : n + 4])])
    return _at([], [line for line in report if line][:1])


def _cargo_uncaptured(opening: re.Match[str], report: list[str], _: list[str]) -> str:
    """Tests that should panic print the same, so the verdict that follows decides."""
    verdicts = _every(r"(?:test .* \.\.\. )?(ok|FAILED)$", report)
    return _cargo(opening, [opening.string, *report], []) if verdicts[:1] == ["FAILED"] else ""


def _go(_: re.Match[str], report: list[str], before: list[str]) -> str:
    """With -v, what a test logged comes before its verdict."""
    logged = r" +(\S+\.go:\d+: .*)|(panic: .*)"
    after = takewhile(lambda line: not re.match(r"=== |FAIL| *--- ", line), report)
    earlier = takewhile(lambda line: not re.match("=== | *--- |ok|FAIL", line), reversed(before))
    verbose = any(line.startswith("=== ") for line in before)
    return _at([], _every(logged, after)[-1:] or _every(logged, earlier if verbose else ())[:1])


def _own_words(opening: re.Match[str], _: list[str], __: list[str]) -> str:
    return opening["cause"]


# The line that opens a report of one failure, and what finds its cause in the lines after and before it.
_TEST_REPORTS: list[tuple[re.Pattern[str], Callable[[re.Match[str], list[str], list[str]], str]]] = [
    (re.compile(opening), explain)
    for opening, explain in (
        (r"_+ (?!_ )(?P<name>.+) _+$", _pytest),
        (r"(?P<name>(?P<cause>(FAILED|ERROR) \S+\.py(::.*| - .*|$)))", _own_words),  # pytest --tb=no
        (r"(FAIL|ERROR): (?P<name>\S+) \(", _unittest),
        (r" +● (?!Console)(?P<name>.+)", _javascript),  # jest
        (r" FAIL  (?P<name>.+( > .+| \]))$", _javascript),  # vitest
        (r"---- (?P<name>\S+).* stdout ----", _cargo),
        (r"thread '(?P<name>.+)'.* panicked at ", _cargo_uncaptured),
        (r" *--- FAIL: (?P<name>\S+)", _go),
        (r"\[ERROR\]   (?P<name>(?P<cause>[\w$]+[.>]\S+ .+))", _own_words),  # Maven's summary
    )
]
