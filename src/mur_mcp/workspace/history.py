"""The commits, refs and stashes that a job made in its copy, and bringing them to the user's repository.

Git never runs in the job's own git folder, whose config could make it run anything. The files that hold refs
and objects are written from the snapshot into a scratch one.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mur_mcp.files import real, replacing
from mur_mcp.workspace.changes import Base, History
from mur_mcp.workspace.git import Checkout, Git
from mur_mcp.workspace.snapshot import Snapshot, Version, is_file, is_folder
from mur_mcp.workspace.store import Contents, chunks, name_of

_REFS = re.compile(r"HEAD|packed-refs|refs/.*|reftable/.*|logs/refs/stash", re.DOTALL)
_INDEX = re.compile(r"index|sharedindex\.\w+")
_OBJECTS = re.compile(r"[0-9a-f]{2}/[0-9a-f]+|pack/[\w.-]+\.(pack|idx)")
_LARGE_FILES = re.compile(r"[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{64}")


def git_folder_of(base: Base, checkout: Checkout) -> str | None:
    """Its path in a copy."""
    objects = real(checkout.repository.common_dir / "objects")
    return next((path.rpartition("/")[0] for path, source in base.shared.items() if source == objects), None)


def _files(
    contents: Contents, folder: Version | None, wanted: re.Pattern[str], since: Version | None = None
) -> dict[str, Version | None]:
    """The wanted files beneath a folder; with `since`, those that differ from that folder's."""
    old, new = (each.content if each and is_folder(each) else "" for each in (since, folder))
    return {
        path: after if is_file(after) else None
        for path, before, after in Snapshot(contents, old).differences(new)
        if wanted.fullmatch(path)
        and (is_file(before) or is_file(after))
        and (before and before[1]) != (after and after[1])
    }


def _write(contents: Contents, files: dict[str, Version | None], folder: Path) -> None:
    for path, entry in files.items():
        if entry:
            (target := folder / path).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            contents.write(entry.content, str(target))


@contextmanager
def with_jobs_index(
    checkout: Checkout, files: Path, contents: Contents, git_folder: Version | None
) -> Iterator[Git]:
    with checkout.git_on(files, contents.folder) as git:
        _write(contents, _files(contents, git_folder, _INDEX), Path(git.env["GIT_DIR"]))
        yield git


@contextmanager
def _with_refs(checkout: Checkout, contents: Contents, git_folder: Version | None) -> Iterator[Git]:
    refs = _files(contents, git_folder, _REFS)
    with checkout.git_on(contents.folder, contents.folder) as git:
        git_dir = Path(git.env["GIT_DIR"])
        _write(contents, refs, git_dir)
        if "reftable/tables.list" in refs:
            with (git_dir / "config").open("a") as config:
                config.write("refstorage = reftable\n")
        yield Git(git.folder, {**git.env, "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(git_dir / "objects")})


def _tips(git: Git) -> tuple[dict[str, str], str]:
    """Each ref's commit by its name without "refs/", every stash and HEAD among them; and HEAD's name."""
    refs = git.refs()
    head = refs.pop("HEAD", "")
    tips = {name.removeprefix("refs/"): commit for name, commit in refs.items()}
    if tips.pop("stash", None):
        tips |= {f"stash/{each[:10]}": each for each in git("rev-list", "-g", "refs/stash").split()}
    if head and head not in refs:
        return tips | {"detached": head}, "detached"
    return tips, head.removeprefix("refs/")


def read_history(
    checkout: Checkout, path: str, base: Snapshot, found: Snapshot, layers: dict[str, str]
) -> History | None:
    """What the git folder at `path` has in `found` that it lacked in `base`."""
    contents, given, folder = found.contents, base.at(path), found.at(path)
    if not is_folder(folder) or not _files(contents, folder, _REFS, given):
        return None

    def objects(name: str, wanted: re.Pattern[str]) -> dict[str, Version | None]:
        layer = Version(0o40700, layers.get(f"{path}/{name}", ""))
        return _files(contents, layer, wanted) | _files(contents, found.at(f"{path}/{name}"), wanted)

    with _with_refs(checkout, contents, given) as git:
        old, _ = _tips(git)
    with _with_refs(checkout, contents, folder) as git:
        _write(contents, objects("objects", _OBJECTS), Path(git.env["GIT_DIR"], "objects"))
        tips, head = _tips(git)
        new = {
            name: tip
            for name, tip in tips.items()
            if old.get(name) != tip and not name.startswith("remotes/")
        }
        if not new:
            return None
        known = "".join(f"^{tip}\n" for tip in old.values())
        walk = ("rev-list", "--ignore-missing", "--missing=allow-any", "--stdin")
        has_own = head in tips and git(*walk, "-1", stdin=f"{tips[head]}\n{known}".encode())
        with (
            tempfile.TemporaryFile(dir=contents.folder) as listed,
            tempfile.TemporaryFile(dir=contents.folder) as pack,
        ):
            git.run(
                *walk,
                "--objects",
                stdin=("".join(f"{tip}\n" for tip in new.values()) + known).encode(),
                stdout=listed,
            )
            listed.seek(0)
            git.run("pack-objects", "--quiet", "--stdout", "--window=0", stdin=listed, stdout=pack)
            pack.seek(0)
            large = {
                name: each.content for name, each in objects("lfs/objects", _LARGE_FILES).items() if each
            }
            return History(contents.add(pack), new, tips[head] if has_own else "", head, large)


def unpack(history: History, checkout: Checkout, contents: Contents) -> None:
    """Adds its objects to the user's repository. Each is hashed again, so a job can forge none."""
    with (
        checkout.git_on(contents.folder, contents.folder) as git,
        contents.open_on_disk(history.pack) as pack,
    ):
        git.run("unpack-objects", "-q", stdin=pack)
    for name, content in history.large_files.items():
        if not (target := checkout.repository.common_dir / "lfs/objects" / name).exists():
            with contents.open(content) as file:
                is_genuine = target.name.startswith(name_of(chunks(file)))
            if is_genuine:
                os.makedirs(target.parent, exist_ok=True)
                with replacing(target) as draft:
                    contents.write(content, draft)


def publish(refs: dict[str, str], checkout: Checkout, prefix: str) -> None:
    """Under a prefix of their own, where no branch or tag of the user's can be moved."""
    if refs:
        updates = (part for name, tip in refs.items() for part in (f"update {prefix}/{name}", tip, ""))
        checkout.repository.git.fields("update-ref", "--no-deref", "-z", "--stdin", given=updates)
