"""The `mur-mcp` program."""

import gc
import sys


def main() -> None:
    # An editor waits on every start, so plain serving skips the command line's imports.
    if sys.argv[1:] in ([], ["serve"]):
        gc.disable()
        from mur_mcp.server.lifetime import serve

        serve()
    from mur_mcp.cli.app import run

    run()
