"""The profile that `doctor` gives Ubuntu is one that AppArmor 4 takes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mur_mcp.sandbox.doctor import apparmor_profile

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def parses():
    """Debian 12's parser predates `userns`, so Debian 13's is unpacked, with its C library."""
    root = Path(os.environ.get("MUR_TEST_CACHE") or Path.home() / ".cache/mur-mcp-test", "apparmor-trixie")
    if not (root / "usr/sbin/apparmor_parser").exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["mmdebstrap", "--quiet", "--variant=extract", "--include=apparmor", "trixie", root], check=True
        )
    (loader,) = root.glob("usr/lib/*-linux-gnu/ld-linux*")
    parser = [
        loader,
        "--library-path",
        loader.parent,
        root / "usr/sbin/apparmor_parser",
        "--config-file=/dev/null",
    ]
    parser += ["--skip-kernel-load", "--skip-cache", "--base", root / "etc/apparmor.d"]
    return lambda lines: subprocess.run(parser, input="\n".join(lines), text=True).returncode == 0


@pytest.mark.parametrize("python", [sys.executable, "/home/a b/[py]{1}/python3"])
def test_the_profile_parses(parses, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    assert parses(apparmor_profile())
    assert not parses([line.replace("userns", "usernss") for line in apparmor_profile()])
