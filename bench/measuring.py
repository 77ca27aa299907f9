"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.mur import Mur, is_fork_server
from tests.support.wire import Wire

CACHE = Path(os.environ.get("MUR_TEST_CACHE") or Path.home() / ".cache/mur-mcp-test")
MUR = [str(Path(sys.executable).with_name("mur-mcp"))]
PROJECT, VERSION = "more-itertools", "10.8.0"
EMPTY_SERVER = """
from mcp.server import MCPServer
server = MCPServer("empty", log_level="ERROR")
@server.tool()
async def nothing() -> None:
    pass
server.run()
"""
EMPTY = [sys.executable, "-c", EMPTY_SERVER]


@contextmanager
def new_home(within=None):
    with tempfile.TemporaryDirectory(prefix="mur-bench-", dir=within) as folder:
        mur = Mur(Path(folder))
        with mur.stack:
            yield mur


@contextmanager
def warm_server(mur):
    with Wire(mur.env, MUR) as wire:
        finish(wire, ["true"] * 8)
        yield wire


def finish(wire, tasks, **options):
    status = wire.wait(wire.start(tasks, **options))
    assert status["counts"] == {"done": len(tasks)}, status
    return status


def yieldshell():
    program = CACHE / "yieldshell/bin/mcp-yieldshell"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
        subprocess.run([program.with_name("pip"), "install", "--quiet", "mcp-yieldshell==1.1.2"], check=True)
    return [str(program)]


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def p99(samples):
    return statistics.quantiles(samples, n=100, method="inclusive")[98]


def family(wire):
    """The server and its helpers."""
    server = psutil.Process(wire.process.pid)
    helpers = [child for child in server.children(recursive=True) if is_fork_server(child)]
    return [server, *helpers]


def is_at_rest(wire):
    """Only the server, the fork server and the holder of its pid namespace are left.

    Idle namespaces are kept for a moment after a job, each with a process of its own.
    """
    return len(family(wire)) <= 3


def megabytes(wire):
    """Of the server alone: helpers come and go, which would hide its growth."""
    return psutil.Process(wire.process.pid).memory_info().rss / 1e6


def peak_megabytes(wire):
    facts = Path(f"/proc/{wire.process.pid}/status").read_text()
    return int(facts.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def public_project(folder):
    """Unpacks more-itertools there, and returns its top."""
    sdist = CACHE / f"{PROJECT.replace('-', '_')}-{VERSION}.tar.gz"
    if not sdist.exists():
        options = ["--quiet", "--no-deps", "--no-binary", PROJECT, "--dest", CACHE]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"{PROJECT}=={VERSION}"], check=True
        )
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top


def _shown(value, unit):
    return f"{value * 1000:.3g} ms" if unit == "s" and value < 1 else f"{value:.3g} {unit}"


def against(work, value, baseline, name, most, unit="s"):
    ratio = value / baseline
    verdict = "" if most is None else "met" if ratio <= most else "**missed**"
    return (
        work,
        f"{_shown(value, unit)} ({ratio:.2f}x)",
        f"{name}: {_shown(baseline, unit)}",
        f"{most}x" if most else "",
        verdict,
    )


def under(work, value, most, unit="s"):
    return (
        work,
        _shown(value, unit),
        "",
        f"under {_shown(most, unit)}",
        "met" if value < most else "**missed**",
    )
