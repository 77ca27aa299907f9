"""Where the output and the diff of a job's earlier attempts are kept. Its trace holds all of them."""

from contextlib import suppress
from pathlib import Path

from mur_mcp.records.folder import JobFolder
from mur_mcp.records.logs import dropped_count_file


def kept_file(folder: JobFolder, attempt: int, latest: Path) -> Path:
    return folder.root / "attempts" / str(attempt) / latest.name


def keep_attempt(folder: JobFolder, attempt: int) -> None:
    """Moves them out of the next attempt's way. Safe to repeat."""
    if not kept_file(folder, attempt, folder.result).exists():
        kept_file(folder, attempt, folder.result).parent.mkdir(parents=True, exist_ok=True)
        for file in (dropped_count_file(folder.result), folder.diff, folder.result):
            with suppress(FileNotFoundError):
                file.rename(kept_file(folder, attempt, file))
