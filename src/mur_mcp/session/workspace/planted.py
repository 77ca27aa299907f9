"""Files in a caller's folder that git, a shell or an editor later runs unconfined."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import quoted, warning

_FILES = (
    *(".git", ".git/config", ".git/config.worktree", ".git/commondir", ".git/hooks", ".mcp.json", ".envrc"),
    *(
        ".vscode/tasks.json",
        ".vscode/settings.json",
        ".vscode/mcp.json",
        ".cursor/mcp.json",
        ".codex/config.toml",
    ),
    *(".claude/settings.json", ".claude/settings.local.json", ".gemini/settings.json"),
)

Marks = dict[str, tuple[int, ...]]


def marks(cwd: Path) -> Marks:
    names = list(_FILES)
    with suppress(OSError):
        names += [
            f".git/hooks/{name}" for name in os.listdir(f"{cwd}/.git/hooks") if not name.endswith(".sample")
        ]
    found: Marks = {}
    for name in names:
        with suppress(OSError):
            item = os.stat(f"{cwd}/{name}")
            # A folder's times move with every commit; only its replacement matters.
            found[name] = (
                (item.st_ino,) if name in (".git", ".git/hooks") else (item.st_ino, item.st_ctime_ns)
            )
    return found


def changes(cwd: Path, before: Marks) -> str | None:
    changed = [name for name, mark in marks(cwd).items() if before.get(name) != mark]
    if not changed:
        return None
    names = ", ".join(quoted(name) for name in changed[:8]) + (" and more" if len(changed) > 8 else "")
    return warning(
        "W-RUN-001", f"{names} changed in {cwd} while a job ran there, and can run unconfined later"
    )


@asynccontextmanager
async def watch_folder(home: Home, cwd: Path, warn: Callable[[str], None]) -> AsyncIterator[None]:
    """Held while a job can write in the caller's own folder."""
    before = marks(cwd)
    try:
        yield
    finally:
        if changed := changes(cwd, before):
            warn(changed)
