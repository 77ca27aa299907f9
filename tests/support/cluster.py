"""A real Ray cluster on loopback: a head that takes no work, and two nodes with homes of their own."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.mur import free_port, until

# `ray start` swaps 127.0.0.1 for the machine's public address whenever more than one node is allowed.
RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: "127.0.0.1"
main()
"""


class Cluster:
    def __init__(self):
        # Short, because Ray keeps Unix sockets in it.
        self.folder, port = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp")), free_port()
        self.address, self.nodes = f"127.0.0.1:{port}", {}
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Makes Ray take 127.0.0.1 for this machine's address, and bind that alone.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self._start(
            "head",
            "--head",
            f"--port={port}",
            "--num-cpus=0",
            "--include-dashboard=false",
            f"--temp-dir={self.folder}",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self, name):
        self._start(name, f"--address={self.address}", "--num-cpus=1")

    def _start(self, name, *options):
        log = self.folder / f"{name}.log"
        command = [
            sys.executable,
            "-c",
            RAY,
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=100000000",
            *options,
        ]
        env = os.environ | self.env | {"MUR_HOME": str(self.folder / name), "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file:
            self.nodes[name] = psutil.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd="/"
            )
        until(
            lambda: "Ray runtime started" in log.read_text() or self.nodes[name].poll() is not None,
            seconds=120,
        )
        assert self.nodes[name].poll() is None, log.read_text()

    def processes(self, name):
        """Ray's own, without the fork server and the jobs beneath it."""
        found, pending = [], [self.nodes[name]]
        while pending:
            with suppress(psutil.Error):
                if "fork_server" not in " ".join((process := pending.pop()).cmdline()):
                    found.append(process)
                    pending += process.children()
        return found

    def kill(self, name):
        for process in self.processes(name):
            with suppress(psutil.Error):
                process.kill()
        self.nodes.pop(name).wait()
