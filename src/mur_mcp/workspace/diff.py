"""Changes as a patch for people to read: of the files' own bytes, whatever git's filters would store."""

import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import IO

from mur_mcp.workspace.changes import Change
from mur_mcp.workspace.files import Blobs, Version, is_folder
from mur_mcp.workspace.git import Repository, c_quoted


def write_diff(changes: dict[str, Change], blobs: Blobs, file: Path) -> str:
    """Returns the diffstat."""
    sides = {
        path: [None if is_folder(version) else version for version in (change.before, change.after)]
        for path, change in changes.items()
        if not change.is_undone
    }
    file.parent.mkdir(exist_ok=True)
    if not any(map(any, sides.values())):
        file.write_bytes(b"")
        return "no changes"
    folder = blobs.folder.parent
    with (
        Repository.absent(folder).scratch(folder, folder, {"fastimport.unpackLimit": "0"}) as git,
        tempfile.TemporaryFile(dir=folder) as stream,
    ):
        for side, name in enumerate((b"before", b"after")):
            stream.write(b"commit refs/heads/%s\ncommitter mur-mcp <> 0 +0000\ndata 0\n" % name)
            for path, versions in sides.items():
                if version := versions[side]:
                    _write_file(stream, path, version, blobs)
        stream.seek(0)
        git.run("fast-import", "--quiet", stdin=stream)
        compare = ("diff-tree", "-r", "--find-renames", "refs/heads/before", "refs/heads/after")
        git(*compare, "--binary", f"--output={file}")
        return git(*compare, "--shortstat").strip() or "no changes"


def _write_file(stream: IO[bytes], path: str, version: Version, blobs: Blobs) -> None:
    name = c_quoted(path)
    if stat.S_ISLNK(version.mode):
        target = os.fsencode(version.content)
        stream.write(b"M 120000 inline %s\ndata %d\n%s\n" % (name, len(target), target))
        return
    with open(blobs.path(version.content), "rb") as content:
        mode = b"755" if version.mode & stat.S_IXUSR else b"644"
        stream.write(b"M %s inline %s\ndata %d\n" % (mode, name, os.fstat(content.fileno()).st_size))
        shutil.copyfileobj(content, stream)
    stream.write(b"\n")
