"""What git says of a repository when a snapshot is taken: what it ignores, and what a branch starts from."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.workspace.files import Blobs
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.git_settings import GitSettings, users_settings
from mur_mcp.workspace.manifest import Checkout

# What is ignored in a folder outside git, beside what its own .gitignore files name.
_USUAL_IGNORES = Path(__file__).with_name("usual.gitignore")


@dataclass(frozen=True)
class Description:
    """A checkout, with what the snapshot needs to know of it only while it is taken."""

    checkout: Checkout
    ignored: list[str]
    # Of those folders, the ones in which a new file would be ignored too.
    wholly_ignored: list[str]
    warnings: tuple[str, ...]


def describe_checkout(home: Home, repository: Repository, blobs: Blobs, *, branch: bool) -> Description:
    settings = GitSettings({"core.excludesfile": str(_USUAL_IGNORES)})
    if repository.exists:
        settings = users_settings(home, repository)
    commit = pack = ""
    with repository.scratch(repository.top, blobs.folder.parent, settings.values, users_index=True) as git:
        ignored = git.fields("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        probes = ignored_among(git, [f"{path}any new file" for path in ignored if path.endswith("/")])
        submodules = _submodules(git) if (repository.top / ".gitmodules").exists() else ()
        if branch and repository.exists:
            commit, pack = _commit_uncommitted(git, repository.git.commit_of("HEAD"), home, blobs)
    return Description(
        Checkout(repository, settings.values, commit, pack, submodules),
        [path.removesuffix("/") for path in ignored],
        [probe.rpartition("/")[0] for probe in probes],
        settings.warnings if branch else (),
    )


def ignored_among(git: Git, paths: list[str]) -> list[str]:
    if not paths:
        return []
    # The ./ keeps a leading colon from being read as magic.
    given = (f"./{path}" for path in paths)
    found = git.fields("check-ignore", "--no-index", "-z", "--stdin", given=given, accept=(0, 1))
    return [path[2:] for path in found]


def stage(git: Git, removed: list[str], written: list[str]) -> None:
    """As `git add` would, but without its look inside submodules, which runs under their config."""
    if removed:
        git.fields("update-index", "--force-remove", "-z", "--stdin", given=removed)
    if written:
        git.fields("update-index", "--add", "--remove", "--replace", "-z", "--stdin", given=written)


def commit_index(git: Git, parent: str | None, message: str) -> str:
    """A commit of the index, or `parent` if it holds the same."""
    tree = git("write-tree", "--missing-ok")
    if parent and tree == git("rev-parse", f"{parent}^{{tree}}"):
        return parent
    return git("commit-tree", tree, "-m", message, *(("-p", parent) if parent else ()))


def _submodules(git: Git) -> tuple[str, ...]:
    staged = git.fields("ls-files", "--stage", "-z")
    return tuple(line.partition("\t")[2] for line in staged if line.startswith("160000"))


def _commit_uncommitted(git: Git, head: str | None, home: Home, blobs: Blobs) -> tuple[str, str]:
    """From the user's own index, so that what a sparse checkout leaves out is not taken as deleted."""
    fields = git.fields("diff-files", "-z", "--name-status", "--ignore-submodules=dirty")
    changed = dict(zip(fields[1::2], fields[::2], strict=True))
    untracked = git.fields("ls-files", "-z", "--others", "--exclude-standard")
    written = [path for path, status in changed.items() if status != "D"]
    written += [path for path in untracked if not path.endswith("/")]
    stage(
        git,
        [path for path, status in changed.items() if status == "D"],
        [path for path in written if _may_be_committed(f"{git.folder}/{path}", home)],
    )
    commit = commit_index(git, head, "Uncommitted changes when the run began")
    if commit == head:
        return commit, ""
    # No ref holds it yet, so `git gc --prune=now` would take it.
    with tempfile.TemporaryFile(dir=blobs.folder.parent) as pack:
        revisions = f"{commit}\n^{head}\n" if head else f"{commit}\n"
        options = ("--quiet", "--revs", "--stdout", "--window=0", "--missing=allow-any")
        git.run("pack-objects", *options, stdin=revisions.encode(), stdout=pack)
        pack.seek(0)
        return commit, blobs.add(pack)


def _may_be_committed(path: str, home: Home) -> bool:
    readable = os.access(path, os.R_OK) or os.path.islink(path) or not os.path.exists(path)
    return readable and not path.startswith(f"{home.root}/")
