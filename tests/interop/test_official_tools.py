"""The MCP project's own inspector and conformance suite."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.mur import REPOSITORY
from tests.support.standing import stand

pytestmark = pytest.mark.interop

# The others need fixture tools with set names.
SCENARIOS = (
    "server-initialize server-session-lifecycle ping tools-list resources-list sep-2164-resource-not-found "
    "server-sse-multiple-streams dns-rebinding-protection caching http-header-validation"
)


@pytest.mark.parametrize(
    ("era", "launcher"), [("legacy", "mur-mcp"), ("modern", "mur-mcp"), ("legacy", "mcp")]
)
def test_the_inspector_calls_a_tool(mur, era, launcher):
    program = [str(Path(sys.executable).with_name(launcher))]
    program += ["run", str(REPOSITORY / "src/mur_mcp/mcp/dev.py")] if launcher == "mcp" else []
    # In the newer protocol the inspector declares Tasks, and follows the task to its result.
    arguments = ["task=echo hi", *(["wait_seconds=30"] if era == "legacy" else [])]
    command = [
        "mcp-inspector",
        "--cli",
        *program,
        "-e",
        f"MUR_HOME={mur.home}",
        "--protocol-era",
        era,
        "--format",
        "json",
    ]
    command += ["--method", "tools/call", "--tool-name", "capsule_shell", "--tool-arg", *arguments]
    env = os.environ | {"HOST": "127.0.0.1", "MCP_INSPECTOR_SECRET_STORE": "memory"}
    printed = json.loads(subprocess.check_output(command, env=env, cwd=mur.project))
    assert printed.get("result", printed)["structuredContent"]["jobs"][0]["output"] == "hi\n"


def relay(listener, port, token):
    """The suite cannot send a token, so this adds it to each request and changes nothing else."""

    def copy(source, target, header):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data.replace(b" HTTP/1.1\r\n", b" HTTP/1.1\r\n" + header, 1))
            target.shutdown(socket.SHUT_WR)

    with suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for arguments in (
                (client, server, f"Authorization: Bearer {token}\r\n".encode()),
                (server, client, b""),
            ):
                threading.Thread(target=copy, args=arguments, daemon=True).start()


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_conformance(mur, scenario):
    _, url, token = stand(mur)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relaying = threading.Thread(target=relay, args=(listener, urlsplit(url).port, token), daemon=True)
        relaying.start()
        command = [
            "conformance",
            "server",
            "--url",
            f"http://127.0.0.1:{listener.getsockname()[1]}/mcp",
            "--scenario",
            scenario,
        ]
        try:
            done = subprocess.run(command, cwd=mur.project, capture_output=True, text=True)
        finally:
            # Closing does not end an accept. If a signal restarted it, it would take a later test's client.
            listener.shutdown(socket.SHUT_RDWR)
            relaying.join()
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 failed" in done.stdout, done.stdout + done.stderr
    assert "Passed: 0/" not in done.stdout, done.stdout + done.stderr
