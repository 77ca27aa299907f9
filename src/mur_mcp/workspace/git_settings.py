"""The part of the user's git configuration that decides what a commit holds, without what jobs added.

Filters are programs, and git-crypt keeps its own in the repository's config, which a job in that folder
can write. So each such file has a record of the user's own values. A value that changed while a job could
write the file is not taken into it.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import quoted, warning
from mur_mcp.workspace.exposure import records_folder, written_while_exposed
from mur_mcp.workspace.files import open_file, short_hash, write_whole
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.threads import locked

_HARMLESS = re.compile(
    r"core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|attributesfile|excludesfile"
    r"|checkroundtripencoding|sharedrepository|trustctime|checkstat)"
)
_FILTER = re.compile(r"filter\..*\.(clean|process)", re.DOTALL)
# git-lfs reads the repository's config for itself, and runs its extensions.
_LFS_PROGRAMS, _INCLUDES = "lfs.extension.", ("include.", "includeif.")
_MAY_NAME_A_PROGRAM = re.compile(rb"(?i)filter|include|extension\b")
_MOST_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class GitSettings:
    """Config keys that are safe to give git, and a warning for the filters that were left out."""

    values: dict[str, str]
    warnings: tuple[str, ...] = ()


def users_settings(home: Home, repository: Repository) -> GitSettings:
    values, warnings = {}, []
    for scope, key, value in _listed(repository.git, "--show-scope"):
        if _HARMLESS.fullmatch(key) or (_FILTER.fullmatch(key) and scope in ("system", "global")):
            values[key] = value
    for file in (repository.common_dir / "config", repository.git_dir / "config.worktree"):
        own, planted = review(home, file) if needs_review(home, file) else ({}, [])
        values |= {key: value for key, value in own.items() if _FILTER.fullmatch(key)}
        if any(key.startswith((_LFS_PROGRAMS, *_INCLUDES)) for key in planted):
            values |= dict.fromkeys(("filter.lfs.clean", "filter.lfs.process"), "")
        if planted:
            names = ", ".join(map(quoted, planted[:4]))
            what = (
                f"{names} changed in {file} while a job could write there, so branches are made without that"
            )
            remedy = f"review it; if it is yours, delete {_record(home, file)} and touch {file}"
            warnings.append(warning("W-GIT-001", what, remedy))
    return GitSettings(values, tuple(warnings))


def needs_review(home: Home, file: Path) -> bool:
    """Cheap enough for every job: most repositories name no program."""
    try:
        with open_file(file) as config:
            text = config.read(_MOST_CONFIG_BYTES)
    except OSError:
        return file.is_symlink()
    return bool(
        len(text) == _MOST_CONFIG_BYTES or _MAY_NAME_A_PROGRAM.search(text) or _record(home, file).exists()
    )


def review(home: Home, file: Path) -> tuple[dict[str, str], list[str]]:
    """Updates the file's record. Returns the user's own values, and the keys that differ from them."""
    record = _record(home, file)
    record.parent.mkdir(parents=True, exist_ok=True)
    with locked(record.with_suffix(".lock")):
        stored: list[dict[str, str]] = json.loads(record.read_bytes()) if record.exists() else [{}, {}]
        own, seen = stored
        now, origins = _programs(file)
        if now != seen:
            # What a planted include brings in can change with no write, by a change of branch.
            doubtful = any(key.startswith(_INCLUDES) and key in now and key not in own for key in seen)
            if not doubtful and not any(written_while_exposed(home, origin) for origin in origins):
                own = {key: value for key, value in own.items() if key in now or key not in seen}
                own |= {key: value for key, value in now.items() if seen.get(key) != value}
            write_whole(record, json.dumps([own, now]).encode())
    return own, sorted(key for key in now.keys() | own.keys() if now.get(key) != own.get(key))


def _record(home: Home, file: Path) -> Path:
    return records_folder(home) / f"{short_hash(file)}.json"


def _programs(file: Path) -> tuple[dict[str, str], set[Path]]:
    """The keys that name a program or bring in another file, and the files that they come from."""
    found, origins = {}, {file}
    for origin, key, value in _listed(Git(file.parent), "--show-origin", "--includes", f"--file={file}"):
        if key.startswith(_INCLUDES):
            found[f"{key}={value}"] = value
        elif _FILTER.fullmatch(key) or key.startswith(_LFS_PROGRAMS):
            found[key] = value
        origins.add(file.parent / origin.removeprefix("file:"))
    return found, origins


def _listed(git: Git, *options: str) -> list[tuple[str, str, str]]:
    fields = git.fields("config", "--list", "-z", *options)
    parted = (field.partition("\n") for field in fields[1::2])
    return [
        (where, key, value if has_value else "true")
        for where, (key, has_value, value) in zip(fields[::2], parted, strict=True)
    ]
