import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mur import REPOSITORY


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, REPOSITORY], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def tools():
    """Where run.sh has put them."""
    return Path(os.environ.get("MUR_TEST_CACHE") or Path.home() / ".cache/mur-mcp-test")
