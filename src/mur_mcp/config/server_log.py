"""The log of our own faults and warnings, which servers and commands share."""

import logging
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from mur_mcp.config.home import Home

# One older file of this size is kept beside it.
_MOST_BYTES = 1 << 20
_FORMAT = "%(asctime)s [%(process)d] %(levelname)s %(name)s: %(message).20000s"


class _HomeFile(RotatingFileHandler):
    def __init__(self, home: Home) -> None:
        super().__init__(home.log, "a", _MOST_BYTES, 1, "utf-8", delay=True, errors="backslashreplace")
        self._home = home
        self.setFormatter(logging.Formatter(_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        # Opened for each record, since another process may rotate it.
        with suppress(OSError):
            self._home.create_private()
            super().emit(record)
            if self.stream:
                self.stream.close()
        self.stream = None

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, stderr still has the record."""


def start_logging(home: Home) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr), _HomeFile(home)]
    logging.basicConfig(handlers=handlers, level=logging.WARNING, format="mur-mcp: %(message)s")
