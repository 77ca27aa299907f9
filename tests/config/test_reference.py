"""docs/reference.md lists every key that the models take, with its default."""

import re
from typing import get_args

import pytest
from pydantic import TypeAdapter

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.fleet import FleetFile
from mur_mcp.config.manifest import ArtifactEntry, ArtifactManifest, Inference, Manifest, McpServer
from mur_mcp.config.models import Model
from mur_mcp.config.yaml_file import Bounds, Section
from tests.support.mur import REPOSITORY

TABLES = {
    "A capsule": Manifest,
    "Capabilities": Capabilities,
    "Inference": Inference,
    "Artifacts": ArtifactEntry,
    "An artifact's own manifest": ArtifactManifest,
    "A fleet": FleetFile,
}


def rows(page, heading):
    """Each key of the section's first table, with the other cells of its row."""
    section = (REPOSITORY / "docs" / page).read_text().split(f"## {heading}\n")[1]
    table = re.search(r"(?m)^\|-.*\n((?:\|.*\n)+)", section)[1]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    return {key: rest for first, *rest in cells for key in re.findall("`(.*?)`", first)}


def block_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(block_in, get_args(annotation))), None)


def keys(model, prefix=""):
    """Each with its field, or None if it is not implemented. A block with a table of its own is one key."""
    found = {}
    for name, field in model.model_fields.items():
        block = block_in(field.annotation)
        inside = block and block not in (*TABLES.values(), McpServer) and not issubclass(block, Bounds)
        found |= keys(block, f"{prefix}{name}.") if inside else {}
        if not (inside and block.model_fields):
            found[prefix + name] = field
    return found | dict.fromkeys(prefix + name for name in model.unimplemented)


@pytest.mark.parametrize("heading", TABLES)
def test_every_key_is_listed_with_its_default(heading):
    documented, fields = rows("reference.md", heading), keys(TABLES[heading])
    assert documented.keys() == fields.keys()
    for key, (default, meaning) in documented.items():
        field = fields[key]
        assert (field is None) == (meaning == "Not implemented."), key
        if field is None or meaning == "Ignored.":
            continue
        assert field.is_required() == (default == "required"), key
        if default.startswith("`"):
            assert (
                TypeAdapter(field.rebuild_annotation()).validate_python(default.strip("`")) == field.default
            )
        elif not default and not field.default_factory:
            assert not field.default, key


@pytest.mark.parametrize(("heading", "model"), [("Models", Model), ("MCP servers", McpServer)])
def test_the_tables_of_models_and_mcp_servers_are_whole(heading, model):
    assert rows("agents.md", heading).keys() == model.model_fields.keys()
