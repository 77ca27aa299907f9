"""`mur-mcp ui`: the live page, in a browser."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from mur_mcp.cli.common import tell
from mur_mcp.config.home import Home


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: a free one.")] = 0,
    standing: Annotated[
        bool, typer.Option("--standing", help="Open the standing server's page instead of serving one.")
    ] = False,
    open_browser: Annotated[bool, typer.Option("--open/--no-open", help="Open the browser.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help='Print {"url": ...} on one line.')] = False,
) -> None:
    """See and steer every server's runs, in a browser."""

    def announce(url: str, launcher: Path) -> None:
        print(json.dumps({"url": url}) if as_json else url, flush=True)
        if not (as_json or standing):
            tell("Keep this address to yourself. Ctrl-C ends the page, and any run resumed from it.")
        if open_browser:
            _open(launcher)

    if standing:
        from mur_mcp.page.launcher import standing_page

        announce(*standing_page(Home.from_environment(), port or None))
    else:
        from mur_mcp.mcp.page_server import serve_page

        serve_page(port, announce)


def _open(launcher: Path) -> None:
    """In a session of its own, so that the browser neither writes on our output nor gets our Ctrl-C."""
    subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", "-t", launcher.as_uri()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
