"""The `mur-mcp` program."""

import gc
import os
import sys


def main() -> None:
    if sys.platform == "win32":
        sys.exit("mur-mcp needs Linux or macOS: on Windows, install and run it inside WSL (`wsl --install`).")
    # What the imports make lives for ever, so collecting among it, now or at exit, only costs time.
    gc.disable()
    from pydantic import BaseModel

    # The SDK defines some 500 models, and we use few. This builds each on first use.
    BaseModel.model_config["defer_build"] = True
    # An editor waits on every start, so plain serving skips the command line's imports.
    if sys.argv[1:] in ([], ["serve"]) and "_MUR_MCP_COMPLETE" not in os.environ:
        from mur_mcp.mcp.lifetime import serve

        serve()
    from mur_mcp.cli.app import run

    gc.freeze()
    gc.enable()
    run()
