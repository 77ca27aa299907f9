"""The folder in which a job's CLI keeps its state."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MOST_READ_BYTES = 16 << 20


class StateFolder:
    """The job can write anywhere beneath `granted`, so no link there is ever followed."""

    def __init__(self, granted: Path, name: str) -> None:
        self._granted, self.path = granted, granted / name

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(name) as (folder, draft):
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(descriptor, "wb") as file:
                file.write(content)

    def link(self, name: str, target: Path) -> None:
        # A folder of that name is the CLI's own, from before the user had one.
        with suppress(IsADirectoryError), self._replacing(name) as (folder, draft):
            os.symlink(target, draft, dir_fd=folder)

    def read(self, name: str, offset: int = 0) -> bytes:
        """Nothing, unless it is a regular file."""
        with suppress(OSError), self._parent(name) as folder:
            descriptor = os.open(Path(name).name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                if stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
                    return os.pread(descriptor, min(about.st_size - offset, _MOST_READ_BYTES), offset)
            finally:
                os.close(descriptor)
        return b""

    def remove(self, name: str) -> None:
        with suppress(OSError), self._parent(name) as folder:
            os.unlink(Path(name).name, dir_fd=folder)

    def create(self) -> None:
        with self._parent("any"):
            pass

    @contextmanager
    def _replacing(self, name: str) -> Iterator[tuple[int, str]]:
        with self._parent(name) as folder:
            yield folder, (draft := f".mur-{os.urandom(6).hex()}")
            os.replace(draft, Path(name).name, src_dir_fd=folder, dst_dir_fd=folder)

    @contextmanager
    def _parent(self, name: str) -> Iterator[int]:
        folder = os.open(self._granted, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for part in (self.path / name).parent.relative_to(self._granted).parts:
                with suppress(FileExistsError):
                    os.mkdir(part, 0o700, dir_fd=folder)
                inner = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            yield folder
        finally:
            os.close(folder)
