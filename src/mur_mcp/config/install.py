"""Putting an artifact in the store. Unpacking is bounded, and cannot leave its folder."""

import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from mur_mcp.config import yaml_file
from mur_mcp.config.capsule import MANIFEST, payload_of, store_name
from mur_mcp.config.manifest import ArtifactManifest
from mur_mcp.errors import MurError, quoted

MAX_BYTES, MAX_FILES = 500 << 20, 10_000


class _Member(NamedTuple):
    name: str
    mode: int
    size: int
    open: Callable[[], IO[Any]]


def install(source: Path, store: Path) -> tuple[ArtifactManifest, Path]:
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store.parent, prefix=".install-") as scratch:
        (draft := Path(scratch, "new")).mkdir()
        try:
            _unpack(source, draft)
        except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, EOFError, ValueError) as error:
            raise _refused(source, f"cannot be unpacked: {error}") from None
        if not (draft / MANIFEST).is_file():
            raise _refused(source, f"has no {MANIFEST} at its root")
        manifest = yaml_file.load(ArtifactManifest, draft / MANIFEST).value
        if manifest.runtime == "driver":
            raise MurError(
                "E-RUN-006", "custom driver components are not run", "name the model in models.yaml"
            )
        payload = payload_of(manifest, draft)
        if manifest.native:
            payload.chmod(0o755)
        folder = store / store_name(manifest.name) / manifest.version
        folder.parent.mkdir(exist_ok=True)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft.rename(folder)
    return manifest, folder


def _refused(source: Path, what: str) -> MurError:
    return MurError("E-ART-001", what, file=source.name)


def _unpack(source: Path, target: Path) -> None:
    if source.is_dir():
        return _copy(source, _files_in(source), target)
    with zipfile.ZipFile(source) as archive:
        files = (info for info in archive.infolist() if not info.is_dir())
        members = (
            _Member(i.filename, i.external_attr >> 16, i.file_size, partial(archive.open, i)) for i in files
        )
        return _copy(source, members, target)


def _files_in(folder: Path) -> Iterator[_Member]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in (*folders, *files)):
            if not stat.S_ISDIR((found := path.lstat()).st_mode):
                yield _Member(
                    str(path.relative_to(folder)), found.st_mode, found.st_size, partial(path.open, "rb")
                )


def _copy(source: Path, found: Iterator[_Member], target: Path) -> None:
    members = list(islice(found, MAX_FILES + 1))
    if len(members) > MAX_FILES or sum(member.size for member in members) > MAX_BYTES:
        raise _refused(source, f"is too large: the limit is {MAX_BYTES >> 20} MiB in {MAX_FILES:,} files")
    for member in members:
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts or "\\" in member.name:
            raise _refused(source, f"holds {quoted(member.name)}, a path that leaves its folder")
        if stat.S_IFMT(member.mode) not in (0, stat.S_IFREG):
            raise _refused(source, f"holds {quoted(member.name)}, a link or special file")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        # Only the declared size is read, so the total above is a true bound.
        with member.open() as content, (target / name).open("xb") as copy:
            while data := content.read(min(1 << 20, member.size - copy.tell())):
                copy.write(data)
        (target / name).chmod(0o755 if member.mode & 0o100 else 0o644)
