"""How a page's token reaches the browser: in a file under $MUR_HOME, which no job can read.

A job may read other processes' command lines, so a browser is given that file's name and never the address.
"""

import html
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.process.kernel import process_identity

_DOCUMENT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0;url={url}">
<title>mur-mcp</title>
<a href="{url}">Open the page</a>
"""


def write_launcher(home: Home, url: str, *, standing: bool) -> Path:
    """The file is of use for as long as this process lives."""
    home.create_private()
    _sweep(home)
    file = home.private / f"page-{'standing' if standing else 'alone'}-{_owner(os.getpid())}.html"
    file.touch(0o600)
    file.write_text(_DOCUMENT.format(url=html.escape(url)), "utf-8")
    return file


def standing_page(home: Home, port: int | None) -> tuple[str, Path]:
    """The address and the file of the newest standing server's page, or of the one on `port`."""
    _sweep(home)
    for file in sorted(home.private.glob("page-standing-*.html"), key=os.path.getmtime, reverse=True):
        link = re.search('href="(.*)"', file.read_text("utf-8"))
        if link and port in (None, urlsplit(link[1]).port):
            return html.unescape(link[1]), file
    what = f"no standing server of {home.root} is running{f' on port {port}' if port else ''}"
    raise MurError("E-NET-001", what, "start one with `mur-mcp serve --http`, or leave out --standing")


def _sweep(home: Home) -> None:
    for file in home.private.glob("page-*.html"):
        pid = file.stem.rpartition("-")[2]
        if pid.isdecimal() and not file.stem.endswith(_owner(int(pid))):
            file.unlink(missing_ok=True)


def _owner(pid: int) -> str:
    """A process id alone is given out again, above all after a reboot."""
    return f"{process_identity(pid)}-{pid}"
