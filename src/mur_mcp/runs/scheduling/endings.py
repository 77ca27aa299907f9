"""What is worked out from an attempt's log as it ends, and how its result is told to other jobs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from mur_mcp.job.seam import Settlement, StopReason
from mur_mcp.records.first_errors import first_errors
from mur_mcp.records.logs import read_tail
from mur_mcp.records.text import fenced
from mur_mcp.runs.store import JobRecord, job_folder
from mur_mcp.runs.store.records import ErrorLine

_COMPARED_BYTES, _COMPARED_LINES = 2000, 10
# Numbers, addresses, ids and temporary names differ between failures that have one cause.
_VARYING = re.compile(r"/tmp/[^\s/]+|\b(?:0x)?[0-9a-f]{7,}\b|[0-9]+")
_REPORTED_CHARS = 8000
_READ_BYTES = 256 * 1024
RESULTS_CHARS = 24_000


def errors_in(log: Path) -> list[ErrorLine]:
    return [{"offset": offset, "line": line} for offset, line in first_errors(log)]


def likeness(ending: Settlement, log: Path, errors: Sequence[ErrorLine]) -> str:
    """Equal for attempts that ended in the same way, with the same words but for their numbers."""
    tail = read_tail(log, _COMPARED_BYTES)[0] if ending.output_bytes else ""
    last = [line for line, _ in groupby(_VARYING.sub("#", tail).splitlines())]
    # The first line of a tail may be cut anywhere.
    last = last[len(last) > 1 and ending.output_bytes > _COMPARED_BYTES :][-_COMPARED_LINES:]
    words = [_VARYING.sub("#", text) for text in (ending.error or "", *(each["line"] for each in errors))]
    kind = (ending.exit_code, ending.stop and ending.stop.reason, ending.resource_limit)
    return hashlib.blake2s(ascii((kind, words, last)).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Result:
    """How a job ended, and what it said."""

    job: int
    title: str
    state: str
    card: str
    stop_reason: StopReason | None
    error: str | None
    advice: str | None
    output: str

    @classmethod
    def of(cls, job: JobRecord, title: str, run_folder: Path, size: int = _READ_BYTES) -> "Result":
        output = read_tail(job_folder(run_folder, job.job).result, size)[0] if job.started else ""
        card = " · ".join(filter(None, (job.settlement, job.diffstat)))
        return cls(job.job, title, job.state, card, job.stop_reason, job.error, job.advice, output)

    @classmethod
    def of_ending(cls, job: int, title: str, ending: Settlement, run_folder: Path) -> "Result":
        output = read_tail(job_folder(run_folder, job).result, _READ_BYTES)[0]
        reason = ending.stop.reason if ending.stop else None
        return cls(job, title, ending.state, ending.card, reason, ending.error, ending.advice, output)

    def report(self, chars: int = _REPORTED_CHARS) -> str:
        """For other jobs and the caller: how it ended always comes with what it said."""
        output = f"[…]{self.output[-chars:]}" if len(self.output) > chars else self.output
        return "\n".join(filter(None, (f"{self.title}: {self.card}", fenced(output), self.advice)))
