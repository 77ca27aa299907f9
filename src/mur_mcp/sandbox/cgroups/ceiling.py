"""The memory ceiling that a server's processes and WebAssembly guests share."""

import os
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from mur_mcp.process import kernel
from mur_mcp.sandbox.cgroups.scopes import Tree, TreeV1, TreeV2


class MemoryCeiling:
    """Guests live in the server, outside the cgroup, so what they reserve is taken off its limit."""

    def __init__(self, configured: int | None) -> None:
        self._configured, self._reserved = configured, 0
        self._tree: Tree | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return self._configured or self._default

    def apply(self, configured: int | None, tree: Tree | None) -> None:
        with self._lock:
            self._configured, self._tree = configured, tree
            self._reserve(self._reserved)

    def reserve(self, size: int) -> bool:
        with self._lock:
            return self._reserve(self._reserved + size)

    def release(self, size: int) -> None:
        with self._lock:
            self._reserved = max(0, self._reserved - size)
            self._reserve(self._reserved)

    def _reserve(self, total: int) -> bool:
        left, tree = self.size - total, self._tree
        if left < 0 or (tree and left != tree.ceiling and not tree.set_ceiling(left)):
            return False
        self._reserved = total
        return True

    @cached_property
    def _default(self) -> int:
        """Three quarters of what the machine, or a cgroup above us, gives."""
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        own = kernel.cgroups_of(os.getpid()) if kernel.LINUX else {}
        start = Path(own.get("memory") or own.get("", "/"))
        for folder in (start, *start.parents) if own else ():
            with suppress(OSError, ValueError):
                sizes.append(
                    int(kernel.read(f"{folder}/{(TreeV1 if 'memory' in own else TreeV2).memory_file}"))
                )
        return min(sizes) * 3 // 4
