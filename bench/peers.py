"""Beside other tools that confine, and on a real project's tests."""

import ast
import json
import shlex
import subprocess
import sys
from statistics import median

from bench.measuring import CACHE, PROJECT, against, finish, new_home, public_project, timed, warm_server

SANDBOXES = ("@anthropic-ai/sandbox-runtime@0.0.84", "@openai/codex@0.177.3")
SHARDS = 8
LAUNCHES = 15
# Timed from inside, so that making the namespace is not held against them.
TIMER = """
import statistics, subprocess, sys, time
def launch():
    started = time.perf_counter()
    subprocess.run(sys.argv[2:], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
print(statistics.median(launch() for _ in range(int(sys.argv[1]))))
"""


def _launch_seconds(mur, *command):
    """With loopback alone, an empty environment and a scratch home, since codex is an agent CLI."""
    offline = ["unshare", "--net", "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]
    path = f"{CACHE}/sandboxes/node_modules/.bin:{mur.env['PATH']}"
    bare = ["env", "-i", f"HOME={mur.home}", f"PATH={path}", sys.executable, "-c", TIMER, str(LAUNCHES)]
    return float(subprocess.check_output([*offline, *bare, *command], cwd=mur.project))


def one_launch():
    """sandbox-runtime needs bubblewrap, socat and ripgrep."""
    install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", CACHE / "sandboxes", *SANDBOXES]
    subprocess.run(install, check=True)
    # codex refuses a home in the temp folder.
    with new_home() as mur, new_home(CACHE) as theirs:
        with warm_server(mur) as wire:
            ours = median(timed(finish, wire, ["true"], cwd=str(mur.project)) for _ in range(LAUNCHES))
        network, files = ("allowedDomains", "deniedDomains"), ("denyRead", "denyWrite")
        settings = {"network": dict.fromkeys(network, ()), "filesystem": dict.fromkeys(files, ())}
        settings["filesystem"]["allowWrite"] = ["."]
        theirs.write(".srt-settings.json", json.dumps(settings))
        for name, command in (("sandbox-runtime", "srt true"), ("`codex sandbox`", "codex sandbox -- true")):
            seconds = _launch_seconds(theirs, *command.split())
            yield against("one `true` job, call to result", ours, seconds, name, None)


def _shards(folder):
    """The project's test classes, dealt out in turn."""
    classes = [
        f"tests.{file.stem}.{node.name}"
        for file in sorted(folder.glob("tests/test_*.py"))
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and "TestCase" in ast.unparse(node.bases)
    ]
    return [shlex.join([sys.executable, "-m", "unittest", *classes[n::SHARDS]]) for n in range(SHARDS)]


def real_suite():
    with new_home() as mur, warm_server(mur) as wire:
        folder = public_project(mur.project)
        shards = _shards(folder)

        def xargs():
            command = ["xargs", "-0", f"-P{SHARDS}", "-n1", "bash", "-c"]
            subprocess.run(
                command, input="\0".join(shards), text=True, cwd=folder, capture_output=True, check=True
            )

        xargs()  # compiles it
        rounds = [(timed(finish, wire, shards, cwd=str(folder)), timed(xargs)) for _ in range(5)]
    ours, bare = map(median, zip(*rounds, strict=True))
    yield against(f"the tests of {PROJECT}, in {SHARDS} shards", ours, bare, "xargs", 1.05)
