"""Putting an artifact in the store. Unpacking is bounded, and cannot leave its folder."""

import os
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from mur_mcp.config import yaml_file
from mur_mcp.config.capsule import MANIFEST, payload_of, store_name
from mur_mcp.config.manifest import ArtifactManifest
from mur_mcp.errors import MurError, quoted

MAX_BYTES, MAX_FILES = 500 << 20, 10_000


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
        _require_plain(source, _files_in(source))
        for name, _, _ in _files_in(source):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, target / name)
        return
    with zipfile.ZipFile(source) as archive:
        files = [info for info in archive.infolist() if not info.is_dir()]
        # zipfile reads no more of a file than its declared size, so the total is a true bound.
        _require_plain(source, ((info.filename, info.external_attr >> 16, info.file_size) for info in files))
        for info in files:
            os.chmod(archive.extract(info, target), 0o755 if info.external_attr >> 16 & 0o100 else 0o644)


def _files_in(folder: Path) -> Iterator[tuple[str, int, int]]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in (*folders, *files)):
            if not stat.S_ISDIR((found := path.lstat()).st_mode):
                yield str(path.relative_to(folder)), found.st_mode, found.st_size


def _require_plain(source: Path, files: Iterator[tuple[str, int, int]]) -> None:
    """`files` has each one's name, mode and size."""
    total = 0
    for count, (name, mode, size) in enumerate(files, 1):
        if count > MAX_FILES or (total := total + size) > MAX_BYTES:
            raise _refused(source, f"is too large: the limit is {MAX_BYTES >> 20} MiB in {MAX_FILES:,} files")
        if name.startswith("/") or ".." in name.split("/") or "\\" in name:
            raise _refused(source, f"holds {quoted(name)}, a path that leaves its folder")
        if stat.S_IFMT(mode) not in (0, stat.S_IFREG):
            raise _refused(source, f"holds {quoted(name)}, a link or special file")
