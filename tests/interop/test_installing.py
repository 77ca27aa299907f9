"""Installed as a user would, outside the checkout."""

import subprocess
import sys

import pytest

from tests.support.mur import REPOSITORY

pytestmark = pytest.mark.interop


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_a_fresh_venv(mur, source):
    package, venv = f"git+{REPOSITORY.as_uri()}", mur.folder / "venv"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", mur.folder, REPOSITORY], check=True)
        (package,) = mur.folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", "-c", REPOSITORY / "constraints.txt", package], check=True
    )

    def run(*arguments):
        return subprocess.check_output([venv / "bin/mur-mcp", *arguments], env=mur.env, cwd="/", text=True)

    assert "Every job ended as planned" in run("demo")
    assert f"file: {venv}" in run("catalog", "develop")
