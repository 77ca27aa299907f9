"""Sandboxes straight from a host, for what no tool call reaches alone: streams, views and loopbacks."""

from contextlib import asynccontextmanager
from itertools import count

from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.settings import HostSettings
from mur_mcp.sandbox.host import open_host
from mur_mcp.sandbox.policy import SandboxSpec

OPEN = {"network": {"allow": ["*"], "unix_sockets": "own"}}


class Sandboxes:
    def __init__(self, host, home):
        self.host, self._home, self._numbers = host, home, count()

    def open(self, grants=OPEN, **fields):
        job = self._home / f"mcp/runs/run/{next(self._numbers)}"
        folders = {name: job / name for name in ("work", "home", "tmp")}
        for folder in folders.values():
            folder.mkdir(parents=True)
        folders["tmp_layer"] = job / "tmp-layer"
        return self.host.sandbox(SandboxSpec("test", Capabilities.model_validate(grants), **folders | fields))


@asynccontextmanager
async def sandboxes(mur, backend):
    async with open_host(HostSettings(sandbox=backend, allow_no_cgroup=True), mur.home) as host:
        yield Sandboxes(host, mur.home)


async def run(sandbox, line, **options):
    """Its exit code and its output."""
    output = bytearray()
    ended = await (await sandbox.spawn(["bash", "-c", line], **options)).pump(output.extend)
    return ended.code, output.decode()
