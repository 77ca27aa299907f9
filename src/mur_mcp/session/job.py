"""One job from spec to settlement. Nothing that goes wrong in it leaves as an exception."""

import errno
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from mur_mcp.errors import MurError
from mur_mcp.session.machine import Machine
from mur_mcp.session.records.folder import JobFolder, remove_tree
from mur_mcp.session.records.output_log import OutputLog
from mur_mcp.session.records.trace import Trace, elapsed_ms
from mur_mcp.session.runners.task import exit_status, run_task
from mur_mcp.session.sandboxing import sandbox_spec
from mur_mcp.session.seam import JobHost, JobSpec, Warned, WorktreeOpened, WorktreeSaved
from mur_mcp.session.session import HookEffects, Session, Totals
from mur_mcp.session.settlement import Settlement, Stopped
from mur_mcp.session.watchdog import start_baseline, wait_for_breach, wait_for_stop, watched
from mur_mcp.session.workspace import planted
from mur_mcp.session.workspace.worktree import Worktree, WorktreePlan

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


async def run_job(spec: JobSpec, host: JobHost, machine: Machine) -> None:
    job = _Job(spec, host, machine)
    host.emit(await job.guarded(job.run))


def _holds_anything(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return True


class _Job:
    def __init__(self, spec: JobSpec, host: JobHost, machine: Machine) -> None:
        self.spec, self.host, self.machine = spec, host, machine
        self.folder = JobFolder(spec.folder)
        self.totals = Totals(turns=spec.iterations)
        self.own_worktree: Worktree | None = None

    async def guarded(self, work: Callable[[], Awaitable[Settlement]]) -> Settlement:
        try:
            return await work()
        except Exception as error:
            return self._settle(error)

    def _settle(self, error: BaseException) -> Settlement:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Stopped):
            return Settlement.stopped(error.stop, self.totals.turns)
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            error = MurError("E-STO-004", f"cannot write in {self.folder.root}: {error.strerror}")
        with suppress(OSError):
            self.folder.log(
                str(error) if isinstance(error, MurError) else "".join(traceback.format_exception(error))
            )
        if not isinstance(error, MurError):
            error = MurError("E-RUN-099", f"{type(error).__name__}: {error}")
        return Settlement.failed(error)

    async def run(self) -> Settlement:
        started, began, folder = time.monotonic(), self.machine.clock.now(), self.folder
        folder.create()
        with Trace(folder.trace) as trace, OutputLog(folder.result) as output:

            async def stop() -> Settlement:
                reason = await wait_for_stop(self.spec, self.host, trace, self.machine.clock, began)
                return Settlement.stopped(reason, self.totals.turns)

            async def work() -> Settlement:
                return await self.guarded(lambda: self._work(trace, output))

            settlement = await watched(work, stop)
            await self._tidy()
            totals = {f"total_{name}": count for name, count in vars(self.totals).items()}
            trace.write(
                "session_end",
                **totals,
                duration_ms=elapsed_ms(started),
                exit_status=exit_status(settlement),
                stop_reason=settlement.stop and settlement.stop.reason,
                settlement=settlement.card,
            )
        return replace(settlement, iterations=self.totals.turns, output_bytes=output.total)

    async def _work(self, trace: Trace, output: OutputLog) -> Settlement:
        spec = self.spec
        if spec.cwd and not spec.cwd.is_dir():
            raise MurError("E-ARG-004", f"cwd {spec.cwd} does not exist on {os.uname().nodename}")
        # It was checked at dispatch; since then, another job may have swapped part of it for a link.
        if spec.cwd and os.path.realpath(spec.cwd) != str(spec.cwd):
            raise MurError("E-ARG-004", f"cwd {spec.cwd} now leads elsewhere, through a symbolic link")
        work, worktree = await self._work_folder()
        callers_cwd = spec.cwd if spec.cwd_is_callers and not worktree else None
        before = planted.marks(callers_cwd) if callers_cwd else {}
        baseline = await start_baseline(self.machine, callers_cwd) if callers_cwd else None
        try:
            async with self.machine.host.sandbox(sandbox_spec(spec, self.folder, work, worktree)) as sandbox:
                session = Session(
                    spec,
                    spec.capsule,
                    self.host,
                    self.machine,
                    self.folder,
                    trace,
                    sandbox,
                    output,
                    run_task,
                    _fire_hooks,
                    self.totals,
                )

                async def breach() -> Settlement:
                    error = await wait_for_breach(session, baseline, worktree.root if worktree else work)
                    advice = f"resource_limit: workdir_max_bytes — {error.what}. Write less, or raise it."
                    return replace(
                        Settlement.failed(error), resource_limit="workdir_max_bytes", advice=advice
                    )

                return await watched(lambda: self.guarded(lambda: _run_session(session)), breach)
        finally:
            if callers_cwd and (changed := planted.changes(callers_cwd, before)):
                self.host.emit(Warned(changed))

    async def _work_folder(self) -> tuple[Path, Worktree | None]:
        plan, cwd = self.spec.worktree, self.spec.cwd
        if not isinstance(plan, WorktreePlan):
            return cwd or self.folder.work, plan
        assert cwd
        base = plan.base or await self.machine.snapshot(plan.key, cwd, self.folder.root)
        self.own_worktree = worktree = Worktree(base, plan.branch, self.folder.root)
        self.host.emit(WorktreeOpened(worktree))
        await self.host.recorded()
        await self.machine.in_thread(worktree.open, cwd)
        return worktree.counterpart(cwd), worktree

    async def _tidy(self) -> None:
        if self.own_worktree:
            try:
                self.host.emit(WorktreeSaved(await self.machine.in_thread(self.own_worktree.save)))
            except MurError as error:
                self.host.emit(Warned(f"{error} (the changes are still in {self.own_worktree.root})"))
        # An empty one stays: freeing its block can cost more than all the rest of a short job.
        if _holds_anything(self.folder.tmp):
            await self.machine.in_thread(remove_tree, self.folder.tmp)


async def _fire_hooks(session: Session, event: str, fields: Mapping[str, object]) -> HookEffects:
    from mur_mcp.session.artifacts import fire_hooks  # loads wasmtime

    return await fire_hooks(session, event, fields)


async def _run_session(session: Session) -> Settlement:
    started, capsule = time.monotonic(), session.capsule
    manifest = capsule.manifest
    model = capsule.models[0].model if capsule.models else ""
    session.folder.log(
        f"{session.trace.session_id}: {capsule.name} {manifest.version} in {session.sandbox.cwd}",
        *capsule.warnings,
        *capsule.stale,
        *session.sandbox.warnings,
    )
    identity = {"capsule_name": capsule.name, "capsule_version": manifest.version, "model": model}
    session.trace.write(
        "session_start",
        **identity,
        max_turns=manifest.inference and manifest.inference.max_turns,
        deadline_secs=session.spec.deadline and round(session.spec.deadline[0], 3),
        tools_declared=capsule.tools,
        effective_grants=session.sandbox.effective_grants,
    )
    await session.fire("stage", shell_allow=list(manifest.capabilities.shell.allow))
    await session.fire(
        "session-start", **identity, session_id=session.trace.session_id, capabilities=capsule.tools
    )
    settlement = await run_task(session, session.spec.task)
    totals = {f"total_{name}": count for name, count in asdict(session.totals).items()}
    await session.fire(
        "session-end", **totals, duration_ms=elapsed_ms(started), exit_status=exit_status(settlement)
    )
    return settlement
