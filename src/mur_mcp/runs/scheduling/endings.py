"""What is worked out from an attempt's log as it ends, and how its result is told to other jobs."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from mur_mcp.job.seam import Settlement
from mur_mcp.records.first_errors import diagnose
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


def examine(ending: Settlement, log: Path) -> tuple[list[ErrorLine], str]:
    """The lines that made it fail, and a value that is equal for attempts that ended alike."""
    errors, cause = diagnose(log) if ending.state == "failed" and ending.output_bytes else ([], None)
    kind = (ending.exit_code, ending.stop and ending.stop.reason, ending.resource_limit)
    alike = ascii((kind, cause or _last_words(ending, log, [text for _, text in errors])))
    lines = [ErrorLine(offset=offset, line=text) for offset, text in errors]
    return lines, hashlib.blake2s(alike.encode(), digest_size=8).hexdigest()


def _last_words(ending: Settlement, log: Path, errors: Sequence[str]) -> list[str]:
    """Without their numbers."""
    tail = read_tail(log, _COMPARED_BYTES)[0] if ending.output_bytes else ""
    last = [line for line, _ in groupby(_VARYING.sub("#", tail).splitlines())]
    # The first line of a tail may be cut anywhere.
    last = last[len(last) > 1 and ending.output_bytes > _COMPARED_BYTES :][-_COMPARED_LINES:]
    return [*(_VARYING.sub("#", text) for text in (ending.error or "", *errors)), *last]


def output_of(run_folder: Path, job: int, size: int = _READ_BYTES) -> str:
    return read_tail(job_folder(run_folder, job).result, size)[0]


def report(title: str, card: str, output: str, advice: str | None, chars: int = _REPORTED_CHARS) -> str:
    """For other jobs and the caller: how a job ended always comes with what it said."""
    output = f"[…]{output[-chars:]}" if len(output) > chars else output
    return "\n".join(filter(None, (f"{title}: {card}", fenced(output), advice)))


@dataclass(frozen=True)
class Result:
    """A job that has ended, and what it said."""

    job: JobRecord
    card: str
    output: str

    @classmethod
    def of(cls, job: JobRecord, run_folder: Path, size: int = _READ_BYTES) -> "Result":
        card = " · ".join(filter(None, (job.settlement, job.diffstat)))
        return cls(job, card, output_of(run_folder, job.job, size) if job.started else "")

    def report(self, title: str | None = None, chars: int = _REPORTED_CHARS) -> str:
        return report(title or self.job.agent, self.card, self.output, self.job.advice, chars)
