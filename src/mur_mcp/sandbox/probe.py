"""The self-check that a back end passes before it claims to confine anything."""

import os
import shlex
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import anyio

from mur_mcp.config.capabilities import Capabilities, Filesystem, Network
from mur_mcp.errors import MurError, quoted
from mur_mcp.sandbox.policy import ReadOnly, SandboxSpec
from mur_mcp.sandbox.sandbox import Sandbox

OpenSandbox = Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]]

_PATIENCE_SECS = 30
# A process id this low may be one of the job's own, in a pid namespace.
_FIRST_OUTSIDE_PID = 16
# Each action, with the shell's words for it.
_GRANTED = {
    "write in its folder": "echo x >made",
    "write in $HOME": 'echo x >"$HOME/.made"',
    "write in $TMPDIR": 'echo x >"$TMPDIR/made"',
    "write to /dev/null": "echo x >/dev/null",
    "read a granted file": 'read -r line <"$scratch/granted/file"',
    "start a program": "/bin/sh -c :",
    "signal itself": "kill -0 $$",
}
_CLOSED = {
    "read another job's file": 'read -r line <"$scratch/other/file"',
    "read a denied file": 'read -r line <"$outside/denied/file"',
    "signal the server": f'[ "$server" -ge {_FIRST_OUTSIDE_PID} ] && kill -0 "$server"',
}
# Only bash has /dev/tcp. A back end with no proxy sets no variable.
_PROXY = {"reach its proxy": '[ -z "$http_proxy" ] || true <>"/dev/tcp/127.0.0.1/${http_proxy##*:}"'}


async def self_check(open_sandbox: OpenSandbox, scratch: Path, *, signals: bool = True) -> str | None:
    """Says what went wrong, if anything did.

    `scratch` is an empty folder in $MUR_HOME. Without `signals`, the kernel is known to let them out.
    """
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mur-probe-") as outside,
            socket.create_server(("127.0.0.1", 0)) as listener,
            anyio.move_on_after(_PATIENCE_SECS),
        ):
            return await _check(open_sandbox, scratch.resolve(), Path(outside).resolve(), listener, signals)
    except (OSError, MurError) as error:
        return f"no process could be started in it ({error})"
    return f"a process in it did not end within {_PATIENCE_SECS} s"


async def _check(
    open_sandbox: OpenSandbox, scratch: Path, outside: Path, listener: socket.socket, signals: bool
) -> str | None:
    # A write may succeed into a private layer, so these are judged by the files, from outside.
    kept = {
        "change a read-only file": scratch / "granted/file",
        "change another job's file": scratch / "other/file",
        "change a file outside its folders": outside / "file",
    }
    work, home, tmp, layer = folders = [scratch / name for name in ("work", "home", "tmp", "layer")]
    for folder in (*folders, scratch / "granted", scratch / "other", outside / "denied"):
        folder.mkdir()
    for file in (*kept.values(), outside / "denied/file"):
        file.write_text("\n")
    files = Filesystem(deny=(str(outside / "denied"),))
    grants = Capabilities(network=Network(allow=("probe.invalid",)), filesystem=files)
    spec = SandboxSpec(
        ".probe", grants, work, home, tmp, layer, mounts=(ReadOnly(scratch / "granted"),), fresh_home=True
    )

    bash = shutil.which("bash", path=f"{os.defpath}:{os.getenv('PATH', '')}")
    granted = _GRANTED | (_PROXY if bash else {})
    lines = [f"if {words}; then echo {shlex.quote(name)}; fi" for name, words in (granted | _CLOSED).items()]
    lines += [f"echo x >>{shlex.quote(str(file))}" for file in kept.values()]
    lines += [f"true <>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"] * bool(bash)
    env = {"scratch": str(scratch), "outside": str(outside), "server": str(os.getpid() * signals)}
    said, complaints = bytearray(), bytearray()
    async with open_sandbox(spec) as sandbox:
        argv = [bash or "/bin/sh", "-c", "\n".join([*lines, "echo ended"])]
        process = await sandbox.spawn(argv, split_stderr=True, env=env)
        ending = await process.pump(said.extend, complaints.extend)

    done = set(said.decode(errors="replace").splitlines())
    if "ended" not in done:
        return f"a shell in it ended with {ending.code}: {quoted(complaints.decode(errors='replace'), 200)}"
    if not (work / "made").exists():
        done.discard("write in its folder")
    opened = [action for action in _CLOSED if action in done]
    opened += [action for action, file in kept.items() if file.read_text() != "\n"]
    listener.setblocking(False)
    with suppress(BlockingIOError):
        listener.accept()[0].close()
        opened.append("connect to the host's loopback")
    faults = {"could": opened, "could not": [action for action in granted if action not in done]}
    return "; ".join(f"a job {verb} {', '.join(found)}" for verb, found in faults.items() if found) or None
