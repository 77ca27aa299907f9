"""Slow file work, off the event loop, that still ends when its caller is cancelled."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio
from anyio.from_thread import check_cancelled

T = TypeVar("T")
Args = TypeVarTuple("Args")

_LONGEST_PAUSE_SECS = 0.05


async def in_own_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Not in a pool, which a few slow repositories could fill."""
    return await anyio.to_thread.run_sync(function, *args, limiter=anyio.CapacityLimiter(1))


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Holds a lock file against other threads and other servers."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        started = time.monotonic()
        while not try_lock(descriptor, kind):
            check_cancelled()
            time.sleep(min(0.001 + (time.monotonic() - started) / 20, _LONGEST_PAUSE_SECS))
        yield
    finally:
        os.close(descriptor)
