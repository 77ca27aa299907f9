"""Commands for setting up: the catalog and artifacts."""

from pathlib import Path
from typing import Annotated

import typer

from mur_mcp.cli.common import Capsules, Json, show, supervised
from mur_mcp.config.home import Home
from mur_mcp.runs.listing import list_catalog
from mur_mcp.runs.replies import wording


def catalog(
    name: Annotated[str | None, typer.Argument()] = None, capsules: Capsules = None, as_json: Json = False
) -> None:
    """List capsules and fleets, and why one cannot start."""
    listing = supervised(lambda supervisor: list_catalog(supervisor, name, None, paged=False), capsules)
    show(listing, as_json, wording.catalog_text)


def install(
    source: Annotated[Path, typer.Argument(exists=True, help="FILE.mur.zip, or a folder.")],
    as_json: Json = False,
) -> None:
    """Install a tool, hook, skill or script capsule."""
    from mur_mcp.config.install import install

    home = Home.from_environment()
    home.create_private()
    manifest, folder = install(source, home.artifacts)
    installed = {"name": manifest.name, "version": manifest.version, "folder": str(folder)}
    show(installed, as_json, "installed {name} {version} in {folder}".format_map)
