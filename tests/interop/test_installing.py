"""Installed as a user would, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.mur import REPOSITORY

pytestmark = pytest.mark.interop
CACHE = Path(os.environ.get("MUR_TEST_CACHE") or Path.home() / ".cache/mur-mcp-test")
PYTHONS = {version: str(CACHE / f"py{version.replace('.', '')}/bin/python") for version in ("3.11", "3.14")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, REPOSITORY], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_carries_the_interfaces_the_capsules_and_the_page(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "mur_mcp/wit/worlds.wit" in names
    assert "mur_mcp/bundled/shell/murmur.yaml" in names
    assert any(name.startswith("mur_mcp/page/") and name.endswith(".css") for name in names)


@pytest.mark.parametrize(
    ("installer", "source", "python"),
    [
        ("pipx", "wheel", "3.11"),
        ("pipx", "git", "3.14"),
        ("uvx", "wheel", "3.14"),
        ("uvx", "git", "3.11"),
    ],
)
def test_the_demo_runs_once_installed(mur, wheel, installer, source, python):
    package = str(wheel) if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    interpreter, constraints = PYTHONS[python], str(REPOSITORY / "constraints.txt")
    places = {name: str(mur.folder / name) for name in ("PIPX_HOME", "PIPX_BIN_DIR", "PIPX_MAN_DIR")}
    env = os.environ | mur.env | places | {"PIP_CONSTRAINT": constraints, "UV_CONSTRAINT": constraints}
    env.pop("PYTHONPATH", None)
    if installer == "pipx":
        subprocess.run(["pipx", "install", "--python", interpreter, package], env=env, check=True)
        program = [f"{places['PIPX_BIN_DIR']}/mur-mcp"]
    else:
        program = ["uvx", "--python", interpreter, "--from", package, "mur-mcp"]

    def run(*arguments):
        return subprocess.check_output([*program, *arguments], env=env, cwd="/", text=True)

    assert "Every job ended as planned" in run("demo")
    assert f"/python{python}/site-packages/mur_mcp/bundled/develop" in run("catalog", "develop")


def test_the_workflow_passes_actionlint():
    subprocess.run(
        [CACHE / "py314/bin/actionlint", *(REPOSITORY / ".github/workflows").glob("*.yml")], check=True
    )
