"""What a job plants in a caller's folder for git, a shell or an editor to run later, unconfined.

Git's filters are programs, and git-crypt keeps its own in the repository's config, which a job in that folder
can write. So each such file has a record of the user's own values. A value that changed while a job could
write the file is not taken into it.

A folder's log tells when that was. It has a line for each job's start (`+`) and end (`-`), and for each
moment at which no job was there (`=`), which ends whatever a dead server left open. Running jobs share a lock
on it.
"""

import json
import os
import re
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from mur_mcp.config.cwd import git_folders
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted, warning
from mur_mcp.files import locked, try_lock, write_whole
from mur_mcp.workspace.git import USUAL_IGNORES, Checkout, Git, Repository
from mur_mcp.workspace.store import in_own_thread, open_file, short_hash

_CONFIGS = ("config", "config.worktree")
_IN_GIT = (*_CONFIGS, "commondir")
_IN_PROJECT = (
    *(".mcp.json", ".envrc", ".cursor/mcp.json", ".codex/config.toml", ".gemini/settings.json"),
    *(".vscode/tasks.json", ".vscode/settings.json", ".vscode/mcp.json"),
    *(".claude/settings.json", ".claude/settings.local.json"),
)
# Hooks that are kept among the sources.
_HOOKS = (".husky", ".githooks", ".claude/hooks", ".pre-commit-config.yaml", "lefthook.yml", ".gitconfig")
_LAST_REVIEW_SECS = 1
_HARMLESS = re.compile(
    r"core\.(autocrlf|eol|filemode|symlinks|ignorecase|precomposeunicode|attributesfile|excludesfile"
    r"|checkroundtripencoding|sharedrepository|trustctime|checkstat)"
)
_FILTER = re.compile(r"filter\..*\.(clean|process)", re.DOTALL)
# git-lfs reads the repository's config for itself, and runs its extensions.
_LFS_PROGRAMS, _INCLUDES = "lfs.extension.", ("include.", "includeif.")
_MAY_NAME_A_PROGRAM = re.compile(rb"(?i)filter|include|extension\b")
_MOST_CONFIG_BYTES = 1 << 20
_MOST_BYTES = 1 << 19
# Files are stamped by a coarser clock than ours.
_TICK_NS = 10_000_000

Marks = dict[str, tuple[int, ...]]


def _marks(cwd: Path, git_dir: str) -> Marks:
    """By path. `git_dir` lies outside `cwd` for a subfolder, a linked worktree or a submodule."""
    found: Marks = {}
    _mark(found, [f"{cwd}/{name}" for name in (".git", *_IN_PROJECT)])
    if os.path.isdir(git_dir):
        files = [f"{git_dir}/{name}" for name in ("hooks", *_IN_GIT)]
        files += [hook for hook in _inside(f"{git_dir}/hooks") if not hook.endswith(".sample")]
        others = [*_inside(f"{git_dir}/worktrees"), *_inside(f"{git_dir}/modules")]
        _mark(found, files + [f"{other}/{name}" for other in others for name in _IN_GIT])
    return found


def _inside(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def _mark(found: Marks, paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):
            item = os.stat(path)
            # A folder's times move with every commit; only its replacement matters.
            found[path] = (item.st_ino,) if stat.S_ISDIR(item.st_mode) else (item.st_ino, item.st_ctime_ns)


def flag_applied(project: Path, paths: Iterable[str], hooks_path: str | None) -> str | None:
    """The warning for those of the written paths that can run unconfined, at any depth."""
    risky = [f"/{name.lower().strip('/')}/" for name in (*_IN_PROJECT, *_HOOKS, hooks_path) if name]
    # A link by one of these names decides what is found beneath it.
    holders = tuple(f"/{name.partition('/')[0]}" for name in _IN_PROJECT)
    found = [
        path
        for path in paths
        if any(name in f"/{path.lower()}/" for name in risky) or f"/{path.lower()}".endswith(holders)
    ]
    return _flag(found, f"came into {project} from a job") if found else None


def _flag(names: list[str], happened: str) -> str:
    shown = ", ".join(quoted(name, 200) for name in names[:8]) + (" and more" if len(names) > 8 else "")
    return warning("W-RUN-001", f"{shown} {happened}, and can run unconfined later")


@asynccontextmanager
async def watch_folder(home: Home, cwd: Path, warn: Callable[[str], None]) -> AsyncIterator[None]:
    """Held while a job can write in the caller's own folder."""
    outside = git_folders(cwd, home, roots=("/",))
    git_dir = str(outside[0] if outside else cwd / ".git")
    before = _marks(cwd, git_dir)
    await _review_configs(home, before)
    try:
        async with AsyncExitStack() as stack:
            for folder in (cwd, *outside):
                await stack.enter_async_context(exposed(home, folder))
            yield
    finally:
        after = _marks(cwd, git_dir)
        if changed := {path: mark for path, mark in after.items() if before.get(path) != mark}:
            names = [path.removeprefix(f"{cwd}/") for path in changed]
            warn(_flag(names, f"changed in {cwd} while a job ran there"))
            # Now, before a write of the user's makes the whole file look like theirs.
            with anyio.move_on_after(_LAST_REVIEW_SECS, shield=True):
                await _review_configs(home, changed)


async def _review_configs(home: Home, paths: Iterable[str]) -> None:
    for file in [Path(path) for path in paths if os.path.basename(path) in _CONFIGS]:
        if needs_review(home, file):
            # A config that git cannot read names no program.
            with suppress(MurError):
                await in_own_thread(review, home, file)


def checkout_of(home: Home, repository: Repository) -> Checkout:
    """With the config keys that are safe to give git, and a warning for the filters that were left out."""
    if not repository.exists:
        return Checkout(repository, {"core.excludesfile": str(USUAL_IGNORES)})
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
    return Checkout(repository, values, tuple(warnings))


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


def records_folder(home: Home) -> Path:
    return home.private / "exposure"


def _log(home: Home, folder: Path) -> str:
    return f"{records_folder(home)}/{short_hash(folder)}.log"


def _note(log: int, sign: str, offset_ns: int = 0) -> None:
    os.write(log, f"{sign}{time.time_ns() + offset_ns}\n".encode())


@asynccontextmanager
async def exposed(home: Home, folder: Path) -> AsyncIterator[None]:
    records_folder(home).mkdir(parents=True, exist_ok=True)
    log = os.open(_log(home, folder), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        if try_lock(log):
            _shorten(log)
            _note(log, "=")
        while not try_lock(log, shared=True):
            await anyio.sleep(0.001)
        _note(log, "+", -_TICK_NS)
        try:
            yield
        finally:
            _note(log, "-")
    finally:
        os.close(log)


def _shorten(log: int) -> None:
    if (size := os.fstat(log).st_size) > _MOST_BYTES:
        newer = os.pread(log, size, size // 2).partition(b"\n")[2]
        os.ftruncate(log, 0)
        os.write(log, newer)


def written_while_exposed(home: Home, file: Path) -> bool:
    try:
        written = file.stat().st_ctime_ns
    except OSError:
        return False
    folders = {*file.parents, *file.resolve().parents}
    return any(start <= written <= end for folder in folders for start, end in _spans(_log(home, folder)))


def _spans(path: str) -> Iterator[tuple[int, float]]:
    if not os.path.exists(path):
        return
    with open(path, "a+b", buffering=0) as log:
        if try_lock(log.fileno()):
            _note(log.fileno(), "=")
        log.seek(0)
        lines = log.read().split()
    jobs = start = 0
    for sign, moment in ((line[:1], int(line[1:])) for line in lines if line[1:].isdigit()):
        if sign == b"+":
            jobs, start = jobs + 1, start if jobs else moment
        elif jobs and not (jobs := jobs - 1 if sign == b"-" else 0):
            yield start, moment
    if jobs:
        yield start, float("inf")
