"""A script capsule: its task is in task.md, and its result in out/result.txt."""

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
from mur_mcp.files import try_lock
from mur_mcp.job.artifacts.tools import Artifacts, work_mount
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Approvals, Session, Totals
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.records.logs import OutputLog
from mur_mcp.wasm.call import Export, GuestGrants, Preopen

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TURN_SECS = 0.01


async def run_script(session: Session, task: str, message: str | None = None) -> Settlement:
    capsule, sandbox, printed = session.capsule, session.sandbox, bytearray()
    assert capsule.component
    work = work_mount(sandbox)
    own = not (session.spec.place.cwd or session.nested)
    # In a folder that is not the job's own, the result must not land among the caller's files.
    out = work.folder / "out" if own and work.writable else session.folder.tmp / f"out-{os.urandom(4).hex()}"
    mounts = [work] if out.parent == work.folder else [work, Preopen(out, "out", True)]
    artifacts, limits = Artifacts.of(session), capsule.manifest.capabilities.limits
    invoke = partial(_invoke, artifacts, session.approvals, session.totals)
    imports: dict[str, Any] = {"invoke": invoke, "request-input": session.request_input}
    grants = GuestGrants(limits, mounts, sandbox.granted_variables(), imports, printed.extend)
    async with _task_file(work.folder, task, own), AsyncExitStack() as stack:
        with suppress(FileExistsError):
            out.mkdir()
        stack.callback(os.close, results := os.open(out, _FOLDER))
        with suppress(FileNotFoundError):
            os.unlink("result.txt", dir_fd=results)
        try:
            await artifacts.call(Export(capsule.component, capsule.name, "script"), [], grants)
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
        while not try_lock(descriptor):
            await anyio.sleep(_TURN_SECS)
        if own:
            _remove_task(descriptor)
        try:
            with open("task.md", "xb", opener=partial(os.open, mode=0o644, dir_fd=descriptor)) as file:
                if not own:
                    stack.callback(_remove_task, descriptor)
                file.write(task.encode(errors="replace"))
        except FileExistsError:
            what = f"{folder} has a task.md, where a script's task must go"
            raise MurError("E-ARG-004", what, "move that file") from None
        yield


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


async def _invoke(artifacts: Artifacts, approvals: Approvals, totals: Totals, name: str, given: Any) -> Any:
    """tool-registry/invoke. A string is its error."""
    started, capsule, status = time.monotonic(), artifacts.capsule, "ok"
    tool = next((each for each in capsule.artifacts_of("tool") if name in (each.name, each.entry.name)), None)
    try:
        if not tool:
            raise Refusal(f"tool {quoted(name)} is not declared", "add it to `artifacts` in murmur.yaml")
        await approvals.authorize(tool.name, {"data": given["data"]})
        answer: Any = {"attachments": []} | (await artifacts.invoke(tool, given["data"])).fields
        said = answer["data"] or ""
    except MurError as error:
        answer, said, status = str(error), str(error), "error"
        artifacts.folder.log(answer)
    totals.tool_calls += 1
    facts = {"input_bytes": len(given["data"] or ""), "output_bytes": len(said), "status": status}
    artifacts.trace.write("tool_call", turn=0, tool_name=name[:200], **facts, duration_ms=elapsed_ms(started))
    return answer
