"""A script capsule: its task is in task.md, and its result in out/result.txt."""

import fcntl
import os
import stat
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from mur_mcp.errors import MurError, Refusal, quoted
from mur_mcp.job.artifacts.calling import call_component, work_mount
from mur_mcp.job.artifacts.tools import invoke
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Session
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.wasm import Grants, Mount

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TURN_SECS = 0.01


async def run_script(session: Session, task: str, message: str | None = None) -> Settlement:
    capsule, sandbox, printed = session.capsule, session.sandbox, bytearray()
    assert capsule.component
    work = work_mount(sandbox)
    own = not (session.spec.cwd or session.nested)
    # In a folder that is not the job's own, the result must not land among the caller's files.
    out = work.folder / "out" if own and work.writable else session.folder.tmp / f"out-{os.urandom(4).hex()}"
    mounts = [work] if out.parent == work.folder else [work, Mount(out, "out", True)]
    imports: dict[str, Any] = {
        "invoke": partial(_invoke, session),
        "request-input": session.request_input,
    }
    grants = Grants(
        capsule.manifest.capabilities.limits, mounts, sandbox.granted_variables(), imports, printed.extend
    )
    async with _task_file(work.folder, task, own), AsyncExitStack() as stack:
        with suppress(FileExistsError):
            out.mkdir()
        stack.callback(os.close, results := os.open(out, _FOLDER))
        with suppress(FileNotFoundError):
            os.unlink("result.txt", dir_fd=results)
        try:
            await call_component(session, capsule.component, capsule.name, "script", "run", [], grants)
        finally:
            session.folder.append_log(f"script-{capsule.name}", bytes(printed))
            with anyio.CancelScope(shield=True):
                if not await session.machine.in_thread(_copy_result, results, session.output):
                    session.output.write(bytes(printed))
    return Settlement.done()


@asynccontextmanager
async def _task_file(folder: Path, task: str, own: bool) -> AsyncIterator[None]:
    """Scripts that share a folder take turns, since each must find its own task.md there."""
    descriptor = os.open(folder, _FOLDER)
    async with AsyncExitStack() as stack:
        stack.callback(os.close, descriptor)
        while not _locked(descriptor):
            await anyio.sleep(_TURN_SECS)
        if own:
            _remove_task(descriptor)
        try:
            with open("task.md", "xb", opener=partial(os.open, mode=0o644, dir_fd=descriptor)) as file:
                if not own:
                    stack.callback(_remove_task, descriptor)
                file.write(task.encode(errors="replace"))
        except FileExistsError:
            raise MurError(
                "E-ARG-004", f"{folder} has a task.md, where a script's task must go", "move that file"
            ) from None
        yield


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_task(folder: int) -> None:
    with suppress(OSError):
        os.unlink("task.md", dir_fd=folder)


def _copy_result(folder: int, output: OutputLog) -> bool:
    """Follows no link, which a guest could aim at a file that it cannot read itself."""
    try:
        descriptor = os.open("result.txt", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return False
    try:
        regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
        while regular and (data := os.read(descriptor, 1 << 20)):
            output.write(data)
    finally:
        os.close(descriptor)
    return regular


async def _invoke(session: Session, name: str, given: dict[str, Any]) -> dict[str, Any] | str:
    """tool-registry/invoke. A string is its error."""
    started, declared = time.monotonic(), [each for each in session.capsule.artifacts if each.role == "tool"]
    tool = next((each for each in declared if name in (each.name, each.entry.name)), None)
    answer: dict[str, Any] | str
    try:
        if not tool:
            raise Refusal(
                f"tool {quoted(name)} is not declared",
                f"add it to `artifacts` in {session.capsule.file.name}",
            )
        await session.approvals.authorize(tool.name, {"data": given["data"]})
        answer = {"attachments": []} | (await invoke(session, tool, given["data"])).fields
    except MurError as error:
        answer = str(error)
        session.folder.log(answer)
    session.totals.tool_calls += 1
    sizes = {
        "input_bytes": len(given["data"] or ""),
        "output_bytes": len(answer if isinstance(answer, str) else answer["data"] or ""),
    }
    status = "error" if isinstance(answer, str) else "ok"
    session.trace.write(
        "tool_call", turn=0, tool_name=name[:200], **sizes, duration_ms=elapsed_ms(started), status=status
    )
    return answer
