"""What jobs changed in a project, kept in `changes/` with every content that is needed to apply it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mur_mcp.workspace.files import Blobs, Version, is_file, same, write_whole
from mur_mcp.workspace.worktree import Changes


class Step(NamedTuple):
    """What one attempt of one job, or one merge, left at a path. None is nothing."""

    author: str
    version: Version | None


@dataclass(frozen=True)
class Change:
    """A path's history since the snapshot. Followers inherit it, so a later step is no conflict."""

    before: Version | None
    steps: tuple[Step, ...]
    ignored: bool = False

    @property
    def after(self) -> Version | None:
        return self.steps[-1].version

    @property
    def is_undone(self) -> bool:
        return same(self.before, self.after)

    def then(self, step: Step) -> "Change":
        return Change(self.before, (*self.steps, step), self.ignored)

    def blobs(self) -> list[str]:
        """Ignored files are never merged, so only their last content counts."""
        versions = [self.after] if self.ignored else [self.before, *(step.version for step in self.steps)]
        return [version.content for version in versions if version and is_file(version)]


@dataclass
class ChangeSet:
    """A workspace's changes by path, those of the jobs that it follows included."""

    paths: dict[str, Change] = field(default_factory=dict)
    # By path, the author of the step that is on the branch.
    committed: dict[str, str] = field(default_factory=dict)
    summary: Changes = field(default_factory=lambda: Changes(None, "no changes"))

    @staticmethod
    def exists(owner: Path) -> bool:
        return _index(owner).exists()

    @classmethod
    def load(cls, owner: Path) -> "ChangeSet":
        if not cls.exists(owner):
            return cls()
        stored = json.loads(_index(owner).read_bytes())
        paths = {
            path: Change(_version(before), tuple(Step(by, _version(each)) for by, each in steps), ignored)
            for path, (before, steps, ignored) in stored["paths"].items()
        }
        summary = Changes(**stored["summary"] | {"warnings": tuple(stored["summary"]["warnings"])})
        return cls(paths, stored["committed"], summary)

    def store(self, owner: Path, blobs: Blobs) -> None:
        for name in self.blobs():
            blobs.hold(name)
        paths = {path: (change.before, change.steps, change.ignored) for path, change in self.paths.items()}
        stored = {"paths": paths, "committed": self.committed, "summary": vars(self.summary)}
        write_whole(_index(owner), json.dumps(stored).encode())

    def blobs(self) -> set[str]:
        return {name for change in self.paths.values() for name in change.blobs()}

    def sources(self) -> dict[str, Change]:
        """The changes that are not to ignored files, parents first."""
        return {path: self.paths[path] for path in sorted(self.paths) if not self.paths[path].ignored}


def blobs_folder(owner: Path) -> Path:
    return owner / "changes/blobs"


def _index(owner: Path) -> Path:
    return owner / "changes/index.json"


def _version(stored: list[Any] | None) -> Version | None:
    return Version(*stored) if stored else None
