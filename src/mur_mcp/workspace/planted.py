"""Files in a caller's folder that git, a shell or an editor later runs unconfined."""

import os
import stat
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted, warning
from mur_mcp.sandbox import git_folders
from mur_mcp.workspace.exposure import exposed
from mur_mcp.workspace.git_settings import needs_review, review
from mur_mcp.workspace.threads import in_own_thread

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
        with ExitStack() as stack:
            for folder in (cwd, *outside):
                stack.enter_context(exposed(home, folder))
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
