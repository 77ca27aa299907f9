"""Whatever a remedy shows as a command or an argument works when it is pasted."""

import ast
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer

from mur_mcp.cli.app import app
from mur_mcp.config.home import PACKAGE
from mur_mcp.errors import CODES
from tests.support.mur import PROGRAM

# It stands for whatever an f-string fills in.
FILLED = "\N{BULLET}"
PLACEHOLDER = re.compile(r"(?:^|[ =])<[^<>]+>(?:$|[ ,;`])|[ =][A-Z]{3,}\b")


def texts(node):
    """The strings under a node, f-strings whole, and no docstring."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else FILLED for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def source_texts():
    return [text for file in PACKAGE.rglob("*.py") for text in texts(ast.parse(file.read_text()))]


def test_every_command_in_the_source_exists_with_its_flags_and_has_no_blank_to_fill(source_texts):
    top = typer.main.get_command(app)
    pattern = rf"mur-mcp ((?:{'|'.join(top.commands)})\b[^`;,·(\n]*)"
    shown = [found for text in source_texts for found in re.findall(pattern, text)]
    assert len(shown) > 20
    for line in shown:
        command, words = top, line.split()
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        flags = {
            "--help",
            *(flag for option in command.params for flag in option.opts + option.secondary_opts),
        }
        assert {word for word in words if word.startswith("--") and FILLED not in word} <= flags, line
        assert not PLACEHOLDER.search(line), line


def test_every_tool_call_in_the_source_names_real_arguments(server, source_texts):
    tools = server.portal.call(server.client.list_tools).tools
    arguments = {tool.name: set(tool.input_schema["properties"]) for tool in tools}
    shown = [found for text in source_texts for found in re.findall(r"(mur_job_\w+)((?: \w+=\S*)+)", text)]
    assert shown
    for tool, given in shown:
        assert set(re.findall(r" (\w+)=", given)) <= arguments[tool], (tool, given)
        assert not PLACEHOLDER.search(given), (tool, given)


def test_no_value_is_shown_in_angle_brackets(source_texts):
    assert [
        text for text in source_texts if re.search(rf"(?:^|[ =])<(?:{FILLED}|{{\w+}}|answer)>", text)
    ] == []


def test_the_commands_in_the_table_run(mur):
    commands = {found for code in CODES.values() for found in re.findall("`(mur-mcp [^`]*)`", code.remedy)}
    assert "mur-mcp gc" in commands
    for command in commands:
        # doctor fails where the host enforces less; a refused command exits with 2.
        assert mur.popen(*shlex.split(command)[1:]).wait() in (0, 1), command


def paste(mur, command):
    env = mur.env | {"PATH": f"{Path(PROGRAM[0]).parent}:{mur.env['PATH']}"}
    subprocess.run(["bash", "-ec", command], env=env, cwd=mur.project, check=True)


def raised_by(card):
    return card.partition("raise it: ")[2]


def test_a_calls_deadline_is_raised_by_its_remedy(server, mur):
    task = "test -e again || { touch again; sleep 60; }"
    job = server.job(task, cwd=mur.project, deadline="0.5s")
    tool, *given = raised_by(job["settlement"]).split()
    server.call(tool, **dict(each.split("=") for each in given))
    assert server.wait(job["run_id"])["state"] == "done"

    (mur.project / "again").unlink()
    stopped = mur.popen("jobs", task, "--cwd", mur.project, "--deadline", "0.5s", "--run-id", "mine")
    assert stopped.wait()
    paste(mur, raised_by(server.status("mine")["jobs"][0]["settlement"]))
    assert server.status("mine")["state"] == "done"


@pytest.mark.parametrize("scope", ["global", "capsule", "fleet"])
def test_a_configured_deadline_is_raised_by_its_remedy(server, mur, scope):
    short = {"deadline": "0.2s"}
    if scope == "global":
        mur.configure(limits=short)
    limits = short if scope == "capsule" else {}
    capsule = mur.capsule("slow", capabilities={"shell": {"allow": ["bash"]}}, limits=limits)
    if scope == "fleet":
        card = server.fleet(mur.fleet(members=[capsule], limits=short), goal="sleep 60")["settlement"]
    else:
        card = server.job("sleep 60", agent=capsule)["settlement"]
    paste(mur, raised_by(card))
    assert any("0.4s" in file.read_text() for file in mur.home.rglob("*.yaml"))
