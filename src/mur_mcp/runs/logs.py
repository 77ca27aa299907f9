"""Reading what a job left: its output, its trace, its diff, and a fleet's channel."""

import codecs
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Literal

from mur_mcp.errors import MurError
from mur_mcp.runs.replies.sizing import REPLY_BYTES, head_within, json_size, timestamp
from mur_mcp.runs.store.reader import RunRecord, Store, job_folder
from mur_mcp.session.fence import fenced, inert, one_line
from mur_mcp.session.records.folder import JobFolder
from mur_mcp.session.records.output_log import bytes_written

What = Literal["output", "trace", "diff", "channel"]

_PAGE_BYTES = REPLY_BYTES - 1500
_LINE_BYTES = 500
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _size(text: str) -> int:
    return max(json_size(text), len(fenced(text).encode()))


def _end_within(data: bytes, size: int, *, whole: bool) -> tuple[str, int]:
    """As much of the end of `data` as fits in `size`, and how many bytes that is."""
    while True:
        data = data if whole else data.lstrip(_CONTINUATION_BYTES)
        if _size(text := inert(data.decode(errors="replace"))) <= size + 16:
            return text, len(data)
        data, whole = data[len(data) // 8 + 1 :], False


def read_tail(path: Path, size: int) -> tuple[str, int]:
    try:
        with path.open("rb", buffering=0) as file:
            start = max(0, os.fstat(file.fileno()).st_size - size)
            return _end_within(os.pread(file.fileno(), size, start), size, whole=not start)
    except FileNotFoundError:
        return "", 0


class Log:
    """One log of a run. `facts` are what any reply that shows it must also say."""

    def __init__(self, store: Store, run: RunRecord, job: int | None, what: What) -> None:
        self.facts: dict[str, Any] = {"run_id": run.id}
        self.path: Path | None = None
        self._content = b""
        self._growing = run.live
        if what == "channel":
            events = store.channel(run.key)
            indented = ((event, event.text.replace("\n", "\n    ")) for event in events)
            self._content = "".join(
                f"{timestamp(e.at)} {e.kind} {e.sender}: {text}\n" for e, text in indented
            ).encode()
        elif what == "diff" and run.fleet:
            self.path = JobFolder(run.folder).diff
        else:
            self._choose_job(store, run, job, what)
        if what == "diff" and self.path and not self.path.exists():
            remedy = "a diff is kept when a job with isolation 'worktree' has ended"
            raise MurError("E-ARG-006", f"run {run.id} has no diff to show", remedy)

    @classmethod
    async def find(cls, store: Store, run_id: str, job: int | None, what: What) -> "Log":
        await store.db.catch_up()
        return cls(store, store.run(run_id), job, what)

    def _choose_job(self, store: Store, run: RunRecord, number: int | None, what: What) -> None:
        if number is None and (total := sum(store.counts(run.key).values())) > 1:
            self.facts["note"] = f"this is job 0 of {total}; pass job for another"
        job = store.job(run, number or 0)
        folder = job_folder(run.folder, job.job)
        self.path = {"output": folder.result, "trace": folder.trace, "diff": folder.diff}[what]
        self.facts |= {"job": job.job, "state": job.state}
        if job.stop_reason:
            self.facts |= {"stop_reason": job.stop_reason, "settlement": one_line(job.settlement or "", 400)}
        if what == "output" and job.state == "queued":
            self.path = None
        elif (
            what == "output"
            and self.path.exists()
            and (dropped := bytes_written(self.path) - self.path.stat().st_size) > 0
        ):
            self.facts["dropped_bytes"] = dropped

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.path and self.path.exists() else io.BytesIO(self._content)

    def page(self, offset: int | None, tail: int | None, grep: str | None) -> dict[str, Any]:
        with self.open() as file:
            total = file.seek(0, os.SEEK_END)
            if offset is not None and offset > total:
                raise MurError(
                    "E-ARG-001", f"offset {offset} is past the end", f"the log holds {total} bytes"
                )
            file.seek(offset or 0)
            if tail is not None:
                page = _last_lines(_matches(file, grep) if grep else file.read(), tail)
            elif grep:
                page = _matching_page(file, grep)
            else:
                page = self._next_page(file, total)
        return self.facts | page | {"total_bytes": total}

    def _next_page(self, file: BinaryIO, total: int) -> dict[str, Any]:
        start = file.tell()
        data = file.read(_PAGE_BYTES)
        while True:
            last = start + len(data) == total
            # A page ends between characters, and between lines where it can.
            if not last and (cut := data.rfind(b"\n") + 1) > len(data) // 2:
                data = data[:cut]
            decoded, used = codecs.utf_8_decode(data, "replace", last and not self._growing)
            if _size(text := inert(decoded)) <= _PAGE_BYTES:
                return {"text": text} if last else {"text": text, "next_offset": start + used}
            data = data[: len(data) * 7 // 8]


def _around(line: bytes, needle: bytes) -> bytes:
    """A long line is cut down to the part with the match."""
    if len(line) <= _LINE_BYTES + len(needle):
        return line
    start = max(0, line.find(needle) - _LINE_BYTES // 2)
    return (
        "…".encode() * bool(start)
        + line[start : start + _LINE_BYTES + len(needle)].rstrip(b"\n")
        + "…\n".encode()
    )


def _finder(grep: str) -> Callable[[bytes], bytes]:
    needle = grep.encode(errors="replace")
    return lambda line: _around(line, needle) if needle in line else b""


def _matches(file: BinaryIO, grep: str) -> bytes:
    return b"".join(map(_finder(grep), file))


def _matching_page(file: BinaryIO, grep: str) -> dict[str, Any]:
    position, text, find = file.tell(), "", _finder(grep)
    for line in file:
        if found := find(line):
            longer = text + inert(found.decode(errors="replace"))
            if text and _size(longer) > _PAGE_BYTES:
                return {"text": text, "next_offset": position}
            text = longer if text else head_within(longer, _PAGE_BYTES // 2)
        position += len(line)
    return {"text": text}


def _last_lines(data: bytes, count: int) -> dict[str, Any]:
    start = len(data) - data.endswith(b"\n")
    for _ in range(count):
        if (start := data.rfind(b"\n", 0, start)) < 0:
            break
    wanted = len(data) - start - 1
    text, used = _end_within(data[start + 1 :][-_PAGE_BYTES:], _PAGE_BYTES, whole=wanted <= _PAGE_BYTES)
    return {"text": text, "omitted_bytes": wanted - used} if used < wanted else {"text": text}
