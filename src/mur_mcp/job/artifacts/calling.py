"""A component call, on the job's record."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mur_mcp.job.session import Session
from mur_mcp.records.folder import elapsed_ms
from mur_mcp.sandbox import Sandbox
from mur_mcp.wasm import CallDeadline, Grants, Mount
from mur_mcp.wasm.interfaces import Role


def work_mount(sandbox: Sandbox) -> Mount:
    return Mount(sandbox.cwd, ".", sandbox.whole_folder_is_writable())


async def call_component(
    session: Session,
    path: Path,
    name: str,
    role: Role,
    function: str,
    arguments: Sequence[Any],
    grants: Grants,
) -> Any:
    started, nested = time.monotonic(), session.capsule.kind == "script" and role == "tool"
    try:
        return await session.machine.wasm.call(path, name, role, function, arguments, grants, nested=nested)
    except CallDeadline:
        timing = {"deadline_seconds": grants.limits.deadline_seconds, "elapsed_ms": elapsed_ms(started)}
        session.trace.write("call_deadline", component=name, role=role, call=function, **timing)
        raise
