"""Each recipe of the manual, run as it is printed."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.model import call
from tests.support.mur import REPOSITORY

CASE = "import unittest\nclass Case(unittest.TestCase):\n    def test(self):\n        {}\n"


def recipe(heading):
    section = (
        (REPOSITORY / "docs/recipes.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    )
    return re.findall("```yaml\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def run(mur):
    mur.env["PATH"] = f"{Path(sys.executable).parent}:{mur.env['PATH']}"

    def run(flow, files, code=0):
        for name, text in (files | {"flow.yaml": flow}).items():
            (mur.project / name).parent.mkdir(parents=True, exist_ok=True)
            (mur.project / name).write_text(text)
        status = mur.cli("jobs", "--flow", mur.project / "flow.yaml", "--json", code=code)
        return {job["name"]: job for job in status["jobs"]}

    return run


def test_sharded_tests(run):
    flaky = "import os; self.assertTrue(os.path.exists('tried') or os.mkdir('tried'))"
    files = {"tests/unit/test_a.py": CASE.format("pass"), "tests/api/test_b.py": CASE.format(flaky)}
    jobs = run(*recipe("Sharded tests"), files)
    assert "Ran 1 test" in jobs["unit"]["output"]
    assert jobs["api"]["attempts"] == 2
    assert "flaky" in jobs["api"]["settlement"]


@pytest.mark.needs("sandbox")
def test_a_dev_server(run):
    assert run(*recipe("A dev server"), {})["check"]["output"] == "200\n"


def test_best_of_three_agents(run, mur, model):
    def agent(turn):
        answer = "42" if "root cause" in turn.task else "41"
        return "done" if turn.answered else call("write_file", path="answer", content=answer)

    model.script(agent)
    files = {
        "answer": "0",
        "tests/unit/test_a.py": CASE.format("self.assertEqual(open('answer').read(), '42')"),
    }
    jobs = run(*recipe("Best of three agents"), files, code=1)
    assert [jobs[f"test-{name}"]["state"] for name in "abc"] == ["failed", "done", "failed"]
    assert "+42" in mur.cli("output", "last", "--job", "b", "--what", "diff")
    assert (mur.project / "answer").read_text() == "0"
    mur.cli("apply", "last", "--job", "b")
    assert (mur.project / "answer").read_text() == "42"


@pytest.mark.needs("sandbox")
def test_an_untrusted_install(run, mur):
    capsule, flow = recipe("An untrusted install")
    mur.write("capsules/untrusted/murmur.yaml", capsule)
    (notes := mur.folder / "notes").write_text("private")
    script = {"install.sh": f"touch installed; cat {notes} 2>/dev/null || echo unseen"}
    assert run(flow.replace("untrusted", "shell"), script)["install"]["output"] == "private"
    assert run(flow, script)["install"]["output"] == "unseen\n"
    assert not (mur.project / "installed").exists()
