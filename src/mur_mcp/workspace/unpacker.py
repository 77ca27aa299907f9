"""Writes many files out of a content store's pack: `python -IS unpacker.py PACK < orders`.

It is a process of its own so that several copies can be filled at once, which threads cannot do. It imports
nothing of ours, to start quickly. If an order fails, it prints the errno and that order's number.
"""

import errno
import marshal
import os
import sqlite3
import sys

# A content's name, and the new file's path, mode and time.
Order = tuple[str, str, int, int]


def _write(pack: sqlite3.Connection, name: str, path: str, mode: int, mtime_ns: int) -> None:
    if not (row := pack.execute("SELECT content FROM contents WHERE name = ?", (name,)).fetchone()):
        raise OSError(errno.ENODATA, "no such content")
    file, content = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), row[0]
    while content:
        content = content[os.write(file, content) :]
    os.fchmod(file, mode)
    os.utime(file, ns=(mtime_ns, mtime_ns))
    os.close(file)


def _main() -> None:
    orders: list[Order] = marshal.loads(sys.stdin.buffer.read())
    pack = sqlite3.connect(sys.argv[1], timeout=60)
    # One transaction, since each takes a lock.
    pack.execute("BEGIN")
    for number, order in enumerate(orders):
        try:
            _write(pack, *order)
        except OSError as error:
            print(error.errno, number)
            return


if __name__ == "__main__":
    _main()
