"""`mur-mcp grants`: what the person has approved for each project, and taking it back."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mur_mcp.cli.common import Json, show
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.files import real


def _text(grants: list[dict[str, str]], heading: str, none: str = "") -> str:
    lines = [f"  {each['project']}: {each['kind']} {each['value']}" for each in grants]
    return "\n".join([heading, *lines]) if lines else none


def list_grants(context: typer.Context, as_json: Json = False) -> None:
    """List the grants that you have approved."""
    from mur_mcp.runs.grants import remembered

    if not context.invoked_subcommand:
        grants = [each.model_dump() for each in remembered(Home.from_environment())]
        show(grants, as_json, lambda grants: _text(grants, "approved:", "no grant is remembered"))


def revoke(
    grant: Annotated[str | None, typer.Argument(help="A path or a variable. Default: all of them.")] = None,
    project: Annotated[Path, typer.Option(help="The project. Default: the one that you are in.")] = Path(),
    as_json: Json = False,
) -> None:
    """Take back a project's grants, so that they are asked for again."""
    from mur_mcp.runs import grants

    home, top = Home.from_environment(), real(project)
    known = grants.remembered(home)
    if all(each.project != str(top) for each in known):
        top = grants.project_of(top, Catalog(home))
    if grant and all(each.value != grant for each in known):
        grant = os.path.realpath(os.path.expanduser(grant))
    gone = [each.model_dump() for each in grants.revoke(home, str(top), value=grant)]
    show(gone, as_json, lambda gone: _text(gone, "revoked:"))
