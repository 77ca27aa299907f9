"""Drives the real server through a real MCP client, in a home of its own."""

import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import anyio
import typer
from mcp import Client, StdioServerParameters
from mcp.types import TextContent
from rich.console import Console
from rich.live import Live

from mur_mcp.cli.watch import run_view

_BASH: dict[str, object] = {"shell": {"allow": ["bash"]}}
_CAPSULES: dict[str, dict[str, object]] = {
    "small": {
        "capabilities": _BASH | {"resources": {"cgroup_memory_bytes": "64MiB", "max_file_size_bytes": "1MiB"}}
    },
    "hasty": {"capabilities": _BASH, "limits": {"deadline": "2s"}},
}
_HOG = f"{shlex.quote(sys.executable)} -c 'b = bytearray(b\"x\") * 256 * 2**20'"

# Each job, with the state and the limit that it should end in.
Expected = list[tuple[dict[str, str], str, str | None]]
_JOBS: Expected = [
    ({"description": "for n in 1 2 3 4; do echo test $n ok; sleep 0.4; done"}, "done", None),
    ({"description": "sleep 0.8; echo 'expected 4, got 5' >&2; exit 1"}, "failed", None),
    (
        {"description": "head -c 2000000 /dev/zero > big.bin", "agent": "small"},
        "failed",
        "max_file_size_bytes",
    ),
    ({"description": "echo waiting for ever; sleep 600", "agent": "hasty"}, "stopped", None),
    (
        {
            "description": "Counted inside a WebAssembly sandbox.\nNo process was started.\n",
            "agent": "wordcount",
        },
        "done",
        None,
    ),
]
_CGROUP_JOB: Expected = [({"description": _HOG, "agent": "small"}, "failed", "cgroup_memory_bytes")]


async def _call(client: Client, tool: str, **arguments: Any) -> tuple[dict[str, Any], str]:
    result = await client.call_tool(tool, arguments)
    text = "".join(part.text for part in result.content if isinstance(part, TextContent))
    if result.is_error:
        raise RuntimeError(text)
    return result.structured_content, text


async def _demonstrate(home: Path, console: Console) -> bool:
    for name, manifest in _CAPSULES.items():
        (folder := home / "capsules" / name).mkdir(parents=True)
        (folder / "murmur.yaml").write_text(json.dumps({"name": name, "version": "1.0.0", **manifest}))
    (home / "config.yaml").write_text("host: {allow_no_cgroup: true}\n")
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "mur_mcp"], env={**os.environ, "MUR_HOME": str(home)}
    )
    async with Client(server) as client:
        console.print(f"Connected to mur-mcp over stdio: {len((await client.list_tools()).tools)} tools.")
        has_cgroup = "W-SEC-010" not in json.dumps((await _call(client, "mur_catalog", name="shell"))[0])
        if not has_cgroup:
            console.print(
                "This host has no usable cgroup, so the demo chose rlimits alone. See `mur-mcp doctor`."
            )
        expected, started = _JOBS + _CGROUP_JOB * has_cgroup, time.monotonic()
        handle, _ = await _call(client, "parallel_jobs", jobs=[job for job, _, _ in expected])
        console.print(
            f"parallel_jobs gave a handle for {len(expected)} jobs in "
            f"{(time.monotonic() - started) * 1000:.0f} ms.\n"
        )
        with Live(console=console, auto_refresh=False) as live:
            while True:
                status, text = await _call(
                    client, "mur_job_status", run_id=handle["run_id"], wait_seconds=0.2
                )
                live.update(run_view(status), refresh=True)
                if status["state"] != "running":
                    break
    console.print("\nThe last mur_job_status reply, as the model reads it:\n")
    console.out(text)
    endings = {job["job"]: (job["state"], job.get("resource_limit")) for job in status["jobs"]}
    return all(endings.get(number) == (state, limit) for number, (_, state, limit) in enumerate(expected))


def demonstrate() -> None:
    console = Console(highlight=False, markup=False)
    with tempfile.TemporaryDirectory(prefix="mur-demo-") as home:
        as_planned = anyio.run(_demonstrate, Path(home), console)
    verdict = (
        "Every job ended as planned." if as_planned else "A job did not end as planned; run `mur-mcp doctor`."
    )
    console.print(f"\n{verdict} To add the server to your editor: mur-mcp config --help")
    raise typer.Exit(int(not as_planned))
