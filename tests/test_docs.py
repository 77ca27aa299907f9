"""The manual's tables and examples agree with the code."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from pydantic import BaseModel

from mur_mcp.cli.app import app
from mur_mcp.config import yaml_file
from mur_mcp.config.capabilities import ComponentLimits, Resources
from mur_mcp.config.fleet import FleetFile
from mur_mcp.config.manifest import Manifest
from mur_mcp.config.models import ModelsFile
from mur_mcp.config.settings import Settings
from mur_mcp.errors import CODES
from tests.support.mur import PROGRAM, REPOSITORY


def page(name):
    return (REPOSITORY / f"docs/{name}.md").read_text()


def table(name, heading):
    section = page(name).partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    ][2:]


def names(cell):
    return re.findall("`([^`]+)`", cell)


def test_the_error_table_is_the_codes_that_the_source_uses():
    assert table("errors", "Error codes") == [[code, *words] for code, words in CODES.items()]
    source = "".join(
        path.read_text() for path in (REPOSITORY / "src").rglob("*.py") if path.name != "errors.py"
    )
    assert set(re.findall("[EW]-[A-Z]{3}-[0-9]{3}", source)) == set(CODES)


def test_the_tool_and_command_tables(server):
    served = {
        tool.name: set(tool.input_schema["properties"])
        for tool in server.portal.call(server.client.list_tools).tools
    }
    documented = {
        names(row[0])[0].replace("NAME", "shell"): set(names(row[1])) for row in table("tools", "MCP tools")
    }
    assert documented == {
        name: served[name] for name in served if name == "capsule_shell" or "capsule_" not in name
    }
    commands = [command.callback.__name__ for command in app.registered_commands] + [
        group.name for group in app.registered_groups
    ]
    assert sorted(name for row in table("cli", "Commands") for name in names(row[0])) == sorted(commands)


@pytest.mark.parametrize(
    ("heading", "model"), [("Host limits", Resources), ("Component limits", ComponentLimits)]
)
def test_the_limit_tables(heading, model):
    documented = {names(row[0])[0]: None if row[1] == "none" else row[1] for row in table("limits", heading)}
    assert documented.keys() == model.model_fields.keys()
    assert model(**documented).model_dump() == model().model_dump()


def test_the_settings_table():
    rows, expected = (
        {key: names(row[1]) for row in table("capsules", "config.yaml") for key in names(row[0])},
        set(),
    )
    for name, value in Settings():
        is_block = isinstance(value, BaseModel) and name != "limits"
        expected |= {f"{name}.{inner}" for inner, _ in value} if is_block else {name}
    assert set(rows) == expected
    for key, (default,) in ((key, shown) for key, shown in rows.items() if shown):
        block, field = key.split(".")
        assert Settings(**{block: {field: default}}).model_dump() == Settings().model_dump()


@pytest.mark.parametrize(
    ("name", "models"),
    [
        ("capsules", [Manifest, Settings]),
        ("agents", [ModelsFile]),
        ("fleets", [FleetFile]),
        ("wasm", [Manifest]),
        ("secrets", [Manifest]),
        ("cluster", [Settings]),
    ],
)
def test_yaml_examples_load_without_a_warning(name, models):
    for text, model in zip(re.findall("```yaml\n(.*?)```", page(name), re.DOTALL), models, strict=True):
        assert not yaml_file.check(model, yaml.safe_load(text), Path(name)).warnings


@pytest.mark.parametrize("name", ["limits", "agents"])
def test_command_examples_run(mur, name):
    commands = "".join(re.findall("```sh\n(.*?)```", page(name), re.DOTALL))
    subprocess.run(
        ["bash", "-ec", commands],
        env=mur.env | {"PATH": f"{Path(PROGRAM[0]).parent}:{mur.env['PATH']}"},
        check=True,
    )
    assert "coder" in (mur.home / "config.yaml").read_text()


def test_links_lead_somewhere():
    for file in (*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\(([^):#]+)#?([^)]*)\)", file.read_text()):
            target = file.parent / path
            assert target.exists(), (file, path)
            if anchor:
                headings = re.findall("(?m)^#+ (.*)", target.read_text())
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (file, anchor)


def test_the_python_example_prints_what_the_page_says(mur):
    code, printed = re.findall("```(?:python|text)\n(.*?)```", page("python-api"), re.DOTALL)
    assert (
        subprocess.check_output([PROGRAM[0], "-c", code], env=mur.env, cwd=mur.project, text=True) == printed
    )


def test_the_command_line_example_runs(mur):
    (commands,) = re.findall("```sh\n(.*?)```", page("cli"), re.DOTALL)
    env = mur.env | {"PATH": f"{Path(PROGRAM[0]).parent}:{mur.env['PATH']}"}
    assert subprocess.check_output(["bash", "-ec", commands], env=env, text=True).endswith("\ntested\n")
