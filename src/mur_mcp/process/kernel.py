"""Which kernel this is, and the small files that it is driven through."""

import os
import sys

LINUX = sys.platform == "linux"


def read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while more := os.read(descriptor, 1 << 12):
            content += more
        return os.fsdecode(content)
    finally:
        os.close(descriptor)


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def counters(path: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, read(path).splitlines())}
