"""Hand long work to the background, under limits, and collect an honest result."""

from importlib import import_module
from typing import TYPE_CHECKING

from mur_mcp.version import __version__

if TYPE_CHECKING:
    from mur_mcp.api import Run, Runs, open_runs
    from mur_mcp.errors import MurError

__all__ = ["MurError", "Run", "Runs", "__version__", "open_runs"]


def __getattr__(name: str) -> object:
    # On first use, since every start of the program imports this file.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("mur_mcp.errors" if name == "MurError" else "mur_mcp.api"), name)
