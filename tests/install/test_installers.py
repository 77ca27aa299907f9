"""Installed as a user would, outside the checkout."""

import os
import subprocess
import zipfile

import pytest

from tests.support.mur import REPOSITORY

pytestmark = pytest.mark.install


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
def test_the_demo_runs_once_installed(mur, wheel, tools, installer, source, python):
    package = str(wheel) if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    interpreter, constraints = (
        f"{tools}/py{python.replace('.', '')}/bin/python",
        str(REPOSITORY / "constraints.txt"),
    )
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


def test_the_workflow_passes_actionlint(tools):
    subprocess.run(
        [tools / "py314/bin/actionlint", *(REPOSITORY / ".github/workflows").glob("*.yml")], check=True
    )
