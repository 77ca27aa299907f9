"""`serve --standing`: finding the standing server, or starting it. As a program, it is that server."""

import hashlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from mur_mcp.config.home import Home
from mur_mcp.files import locked, real, try_lock
from mur_mcp.version import __version__


class OnDemandServer:
    """One serves each installation and set of capsule folders. It holds a lock on the file with its port."""

    def __init__(self, home: Home, capsule_folders: Sequence[Path], idle_secs: float) -> None:
        self._home, self._idle_secs = home, idle_secs
        self._folders = [str(real(folder)) for folder in capsule_folders]
        identity = repr((__version__, sys.prefix, self._folders)).encode()
        self._file = home.private / f"standing-{hashlib.sha256(identity).hexdigest()[:12]}.port"
        self.log = self._file.with_suffix(".log")

    def url(self) -> str:
        """Asked before each request: once the server has left, its port may be anybody's."""
        self._home.create_private()
        with locked(self._file.with_suffix(".lock")), self._file.open("a+") as file:
            if try_lock(file.fileno()):
                self._start(file)
            file.seek(0)
            return f"http://127.0.0.1:{file.read()}/mcp"

    def _start(self, held: IO[str]) -> None:
        """It inherits the lock and a socket that already listens, so nobody waits for it to be ready."""
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log.open("w") as log:
            held.truncate(0)
            print(listener.getsockname()[1], end="", file=held, flush=True)
            arguments = [str(listener.fileno()), str(held.fileno()), str(self._idle_secs), *self._folders]
            subprocess.run(
                [sys.executable, "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=os.environ | {"MUR_HOME": str(self._home.root)},
                pass_fds=(listener.fileno(), held.fileno()),
                start_new_session=True,
                check=True,
            )


def _serve(listener: str, lock: str, idle_secs: str, *folders: str) -> None:
    if os.fork():  # clients also end the descendants of their servers
        os._exit(0)
    from mur_mcp.mcp.standing import serve_on

    for descriptor in (listener, lock):
        os.set_inheritable(int(descriptor), False)
    serve_on(socket.socket(fileno=int(listener)), [*map(Path, folders)], idle_secs=float(idle_secs))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
