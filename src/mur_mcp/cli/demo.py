"""Drives the real server through a real MCP client, in a home of its own."""

import json
import os
import shlex
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anyio
import typer
from mcp import Client, StdioServerParameters
from mcp.types import TextContent
from rich.console import Console
from rich.live import Live

from mur_mcp.cli.watch import run_view

# The jobs use this Python, which uvx keeps in a folder that is closed to them.
_OUR_PYTHON = {"filesystem": {"read": [sys.prefix, sys.base_prefix]}}
_BASH: dict[str, object] = {"shell": {"allow": ["bash"]}, **_OUR_PYTHON}
_SETTINGS = {"host": {"allow_no_cgroup": True}, "capsules": {"shell": {"capabilities": _OUR_PYTHON}}}
_SMALL = {"cgroup_memory_bytes": "64MiB", "max_file_size_bytes": "1MiB"}
_CAPSULES: dict[str, dict[str, object]] = {
    "small": {"capabilities": _BASH | {"resources": _SMALL}},
    "hasty": {"capabilities": _BASH, "limits": {"deadline": "2s"}},
}
_PYTHON = shlex.quote(sys.executable)
_CHECK = r"""#!/usr/bin/env bash
exec 3<>/dev/tcp/127.0.0.1/$1
printf 'GET /page.txt HTTP/1.0\r\n\r\n' >&3
echo "got: ${page:=$(tail -1 <&3)}"
test "$page" = 'Hello, world'
"""
_HOG = f"{_PYTHON} -c 'b = bytearray(b\"x\") * 256 * 2**20'"

# A capsule and its task, with the state and the limit that the job should end in.
_JOBS = [
    ("shell", "for n in 1 2 3 4; do echo test $n ok; sleep 0.4; done", "done", None),
    ("shell", "sleep 0.8; echo 'expected 4, got 5' >&2; exit 1", "failed", None),
    ("small", "head -c 2000000 /dev/zero > big.bin", "failed", "max_file_size_bytes"),
    ("hasty", "echo waiting for ever; sleep 600", "stopped", None),
    ("wordcount", "Counted inside a WebAssembly sandbox.\nNo process was started.\n", "done", None),
]
_CGROUP_JOB = ("small", _HOG, "failed", "cgroup_memory_bytes")


async def _call(client: Client, tool: str, **arguments: Any) -> tuple[dict[str, Any], str]:
    result = await client.call_tool(tool, arguments)
    text = "".join(part.text for part in result.content if isinstance(part, TextContent))
    if result.is_error:
        raise RuntimeError(text)
    return result.structured_content, text


class _Demo:
    def __init__(self, client: Client, console: Console) -> None:
        self._client, self._console = client, console

    async def workflow(self, project: Path) -> bool:
        (page := project / "page.txt").write_text("Helo, world\n")
        (project / "check").write_text(_CHECK)
        (project / "check").chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        serve = f"{_PYTHON} -m http.server {port} --bind 127.0.0.1"
        fetch = f"./check {port}"
        web = {"name": "web", "description": serve, "ready": f"port:{port}"}
        test = {"name": "test", "description": fetch, "after": ["web"]}
        publish = {"name": "publish", "description": "echo published", "after": ["test"]}
        self._heading("1. One call: start a server, test against it, then publish. The page has a typo.")
        broken = await self._run([web, test, publish], cwd=str(project))

        fix = {"name": "fix", "description": "echo 'Hello, world' > page.txt"}
        self._heading("2. Try a fix on a copy of the project, and test that.")
        mended = await self._run([fix, web | {"after": ["fix"]}, test], cwd=str(project), isolation="copy")
        self._console.print(f"The project still says: {(before := page.read_text().strip())}")
        await _call(self._client, "mur_job_apply", run_id=mended["run_id"], job=0)
        self._console.print(f"After mur_job_apply:    {(after := page.read_text().strip())}")
        states = [[job["state"] for job in _in_order(status)] for status in (broken, mended)]
        expected = [["done", "failed", "stopped"], ["done"] * 3]
        return states == expected and (before, after) == ("Helo, world", "Hello, world")

    async def limits(self) -> bool:
        self._heading("3. Jobs that pass, fail and hit their limits.")
        shell = (await _call(self._client, "mur_catalog", name="shell"))[0]
        if not (has_cgroup := "W-SEC-010" not in json.dumps(shell)):
            self._console.print("With no usable cgroup, rlimits alone apply here. See `mur-mcp doctor`.")
        expected = _JOBS + [_CGROUP_JOB] * has_cgroup
        status = await self._run([{"agent": agent, "description": task} for agent, task, *_ in expected])
        self._heading("The last mur_job_status reply, as the model reads it:")
        _, text = await _call(self._client, "mur_job_status", run_id=status["run_id"], show="problems")
        self._console.out(text)
        endings = [(job["state"], job.get("resource_limit")) for job in _in_order(status)]
        return endings == [job[2:] for job in expected]

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}\n", style="bold")

    async def _run(self, jobs: Sequence[object], **options: str) -> dict[str, Any]:
        status, _ = await _call(self._client, "parallel_jobs", jobs=jobs, **options)
        asking = {"run_id": status["run_id"], "wait_seconds": 0.2}
        with Live(console=self._console, auto_refresh=False) as live:
            while status.get("state", "running") == "running":
                status, _ = await _call(self._client, "mur_job_status", **asking)
                live.update(run_view(status), refresh=True)
        self._console.print()
        return status


def _in_order(status: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(status["jobs"], key=lambda job: job["job"])


async def _demonstrate(scratch: Path, console: Console) -> bool:
    home, project = scratch / "home", scratch / "project"
    project.mkdir()
    for name, manifest in _CAPSULES.items():
        (folder := home / "capsules" / name).mkdir(parents=True)
        (folder / "murmur.yaml").write_text(json.dumps({"name": name, "version": "1.0.0", **manifest}))
    (home / "config.yaml").write_text(json.dumps(_SETTINGS, ensure_ascii=False), "utf-8")
    env = {**os.environ, "MUR_HOME": str(home)}
    server = StdioServerParameters(command=sys.executable, args=["-m", "mur_mcp"], env=env)
    async with Client(server) as client:
        console.print(f"Connected to mur-mcp over stdio: {len((await client.list_tools()).tools)} tools.")
        demo = _Demo(client, console)
        return all([await demo.workflow(project), await demo.limits()])


def demonstrate() -> None:
    console = Console(highlight=False, markup=False)
    with tempfile.TemporaryDirectory(prefix="mur-demo-") as scratch:
        as_planned = anyio.run(_demonstrate, Path(scratch), console)
    verdict = "Every job ended as planned." if as_planned else "A job ended otherwise; run `mur-mcp doctor`."
    console.print(f"\n{verdict} To add the server to your editor: mur-mcp config --help")
    raise typer.Exit(int(not as_planned))
