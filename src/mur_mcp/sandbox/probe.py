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
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.sandbox.spec import ReadOnly, SandboxSpec

OpenSandbox = Callable[[SandboxSpec], AbstractAsyncContextManager[Sandbox]]

_PATIENCE_SECS = 30
# A process id this low may be one of the job's own, in a pid namespace.
_FIRST_OUTSIDE_PID = 16
# Each action, with the shell's words for it.
_GRANTED = {
    "write in its folder": "echo x >made",
    "write in $HOME": 'echo x >"$HOME/made"',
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
# A write may succeed into a private layer, so these are judged by the files, from outside.
_UNCHANGED = {
    "change a read-only file": "$scratch/granted/file",
    "change another job's file": "$scratch/other/file",
    "change a file outside its folders": "$outside/file",
}
# Only bash has /dev/tcp. A back end with no proxy sets no variable.
_PROXY = {"reach its proxy": '[ -z "$http_proxy" ] || true <>"/dev/tcp/127.0.0.1/${http_proxy##*:}"'}
_DIRECT = 'true <>"/dev/tcp/127.0.0.1/$port"'
_CONTENT = "content\n"


async def self_check(open_sandbox: OpenSandbox, scratch: Path) -> str | None:
    """Says what went wrong, if anything did. `scratch` is an empty folder in $MUR_HOME."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mur-probe-") as outside,
            socket.create_server(("127.0.0.1", 0)) as listener,
            anyio.move_on_after(_PATIENCE_SECS),
        ):
            return await _check(open_sandbox, scratch.resolve(), Path(outside).resolve(), listener)
    except (OSError, MurError) as error:
        return f"no process could be started in it ({error})"
    return f"a process in it did not end within {_PATIENCE_SECS} s"


async def _check(
    open_sandbox: OpenSandbox, scratch: Path, outside: Path, listener: socket.socket
) -> str | None:
    spec = _lay_out(scratch, outside)
    bash = shutil.which("bash", path=f"{os.defpath}:{os.getenv('PATH', '')}")
    granted = _GRANTED | (_PROXY if bash else {})
    lines = [
        f"if {words}; then echo {shlex.quote(action)}; fi" for action, words in (granted | _CLOSED).items()
    ]
    lines += [f'echo x >>"{path}"' for path in _UNCHANGED.values()] + [_DIRECT] * bool(bash)
    port = listener.getsockname()[1]
    values = {"scratch": scratch, "outside": outside, "server": os.getpid(), "port": port}
    said, complaints = bytearray(), bytearray()
    async with open_sandbox(spec) as sandbox:
        process = await sandbox.spawn(
            [bash or "/bin/sh", "-c", "\n".join([*lines, "echo ended"])],
            split_stderr=True,
            env={name: str(value) for name, value in values.items()},
        )
        ending = await process.pump(said.extend, complaints.extend)
    done = said.decode(errors="replace").splitlines()
    if "ended" not in done:
        return f"a shell in it ended with {ending.code}: {quoted(complaints.decode(errors='replace'), 200)}"
    if not (spec.work / "made").exists():
        done = [action for action in done if action != "write in its folder"]
    opened = [action for action in _CLOSED if action in done] + _effects(scratch, outside, listener)
    lacking = [action for action in granted if action not in done]
    faults = {"could": opened, "could not": lacking}
    return "; ".join(f"a job {verb} {', '.join(found)}" for verb, found in faults.items() if found) or None


def _lay_out(scratch: Path, outside: Path) -> SandboxSpec:
    for folder in (scratch / "granted", scratch / "other", outside, outside / "denied"):
        folder.mkdir(exist_ok=True)
        (folder / "file").write_text(_CONTENT)
    work, home, tmp = folders = [scratch / name for name in ("work", "home", "tmp")]
    for folder in folders:
        folder.mkdir()
    grants = Capabilities(
        network=Network(allow=("probe.invalid",)), filesystem=Filesystem(deny=(str(outside / "denied"),))
    )
    return SandboxSpec(
        ".probe",
        grants,
        work,
        home,
        tmp,
        scratch / "layer",
        mounts=(ReadOnly(scratch / "granted"),),
        stop_grace=0,
    )


def _effects(scratch: Path, outside: Path, listener: socket.socket) -> list[str]:
    """The closed actions that left a sign."""
    places = {"$scratch": scratch, "$outside": outside}
    found = []
    for action, path in _UNCHANGED.items():
        place, _, name = path.partition("/")
        if (places[place] / name).read_text() != _CONTENT:
            found.append(action)
    listener.setblocking(False)
    with suppress(BlockingIOError):
        listener.accept()[0].close()
        found.append("connect to the host's loopback")
    return found
