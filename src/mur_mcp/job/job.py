"""One job from spec to settlement. Nothing that goes wrong in it leaves as an exception."""

import logging
import os
import time
import traceback
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mur_mcp.config.hosts import grant_line
from mur_mcp.errors import DISK_ERRORS, MurError, storage_error, unwrapped
from mur_mcp.job.disk_usage import Walk
from mur_mcp.job.machine import Machine
from mur_mcp.job.quota import DiskQuota, start_baseline
from mur_mcp.job.runners.task import exit_status, run_session, run_task
from mur_mcp.job.sandboxing import sandbox_spec
from mur_mcp.job.seam import (
    JobHost,
    JobSpec,
    Noted,
    Settlement,
    Stop,
    Stopped,
    Warned,
    WorktreeOpened,
    WorktreeSaved,
)
from mur_mcp.job.session import HookEffects, Session, Totals
from mur_mcp.job.watchdog import Watchdog
from mur_mcp.records.folder import JobFolder, Trace, elapsed_ms, remove_tree
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.sandbox.spec import tmp_layer_files
from mur_mcp.workspace import (
    Placement,
    Worktree,
    WorktreePlan,
    open_workspace,
    plan_workspace,
    save_workspace,
    watch_folder,
)

# What a job that was told to stop still has for saving its changes.
_SAVE_SECS = 5

log = logging.getLogger(__name__)


async def run_job(spec: JobSpec, host: JobHost, machine: Machine) -> None:
    host.emit(await _Job(spec, host, machine).run())


class _Job:
    def __init__(self, spec: JobSpec, host: JobHost, machine: Machine) -> None:
        self.spec, self.host, self.machine = spec, host, machine
        self.folder = JobFolder(spec.folder)
        self.tmp_layer = spec.shared_tmp or self.folder.tmp_layer
        self.totals = Totals(turns=spec.iterations)
        self.own_worktree: Worktree | None = None
        # How the work itself ended, if it did.
        self.ending: Settlement | None = None
        self.denial: str | None = None

    async def run(self) -> Settlement:
        started = time.monotonic()
        try:
            self.folder.create()
            with Trace(self.folder.trace) as trace, OutputLog(self.folder.result) as output:
                watchdog = Watchdog(self.spec, self.host, self.machine.clock, trace)
                async with watchdog.over_work():
                    await self._work(watchdog, trace, output)
                settlement = _advised(self._verdict(watchdog.interruption), self.denial)
                settlement = await self._tidy(watchdog, settlement)
                trace.write(
                    "session_end",
                    **self.totals.as_fields(),
                    duration_ms=elapsed_ms(started),
                    exit_status=exit_status(settlement),
                    stop_reason=settlement.stop and settlement.stop.reason,
                    settlement=settlement.card,
                )
        except Exception as error:
            return self._settle(error)
        return replace(settlement, iterations=self.totals.turns, output_bytes=output.total)

    async def _work(self, watchdog: Watchdog, trace: Trace, output: OutputLog) -> None:
        """Finds the job its files, confines it, and runs its capsule."""
        spec, machine, sandbox = self.spec, self.machine, None
        try:
            async with AsyncExitStack() as stack:
                placement, worktree, baseline = await self._place(stack)
                confinement = sandbox_spec(spec, self.folder, placement, worktree, self.tmp_layer)
                sandbox = await stack.enter_async_context(machine.host.sandbox(confinement))
                limit = spec.capsule.manifest.capabilities.resources.workdir_max_bytes
                measured = placement.measured or [placement.work]
                watchdog.quota = DiskQuota(
                    machine,
                    limit,
                    self.folder,
                    measured,
                    self.tmp_layer,
                    baseline,
                    sandbox.close_to_processes,
                )
                session = Session(
                    spec,
                    spec.capsule,
                    self.host,
                    machine,
                    self.folder,
                    trace,
                    sandbox,
                    output,
                    run_task,
                    _fire_hooks,
                    watchdog.typed_line,
                    self.totals,
                )
                ending = await run_session(session)
                self.ending = _advised(ending, placement.advice) if ending.state == "failed" else ending
        except Exception as error:
            self.ending = self._settle(error)
        finally:
            if sandbox:
                self._note_aftermath(sandbox)

    async def _place(self, stack: AsyncExitStack) -> tuple[Placement, Worktree | None, int | Walk]:
        """Where the job works, the copy that this lies in, and how much was there before."""
        spec, cwd, worktree = self.spec, self.spec.cwd, self.spec.worktree
        if cwd is None:
            return Placement(self.folder.work), None, 0
        _require_unmoved(cwd)
        if isinstance(worktree, WorktreePlan):
            self.own_worktree = worktree = await plan_workspace(self.machine, worktree, cwd, self.folder.root)
            self.host.emit(WorktreeOpened(worktree))
            await self.host.recorded()
            await open_workspace(self.machine, worktree, cwd)
        if worktree:
            placement = worktree.placement(cwd)
            return placement, worktree, placement.given_bytes
        if not spec.cwd_is_callers:
            return Placement(cwd), None, 0
        await stack.enter_async_context(watch_folder(self.machine.home, cwd, self._warn))
        return Placement(cwd), None, await start_baseline(self.machine, cwd)

    def _verdict(self, interruption: Stop | Settlement | None) -> Settlement:
        """Work that ended by itself keeps its ending, though a stop came at the same moment."""
        if isinstance(interruption, Settlement):
            return interruption
        if self.ending:
            return self.ending
        assert interruption
        return Settlement.stopped(interruption, self.totals.turns)

    async def _tidy(self, watchdog: Watchdog, settlement: Settlement) -> Settlement:
        if self.own_worktree and (unsaved := await self._save(watchdog, self.own_worktree)):
            if settlement.state == "done":
                settlement = replace(Settlement.failed(unsaved), exit_code=settlement.exit_code)
            else:
                self._warn(str(unsaved))
        # An empty one stays: freeing its block can cost more than all the rest of a short job.
        if _holds_anything(self.folder.tmp):
            await self.machine.in_thread(remove_tree, self.folder.tmp)
        return settlement

    async def _save(self, watchdog: Watchdog, worktree: Worktree) -> MurError | None:
        """Returns why the job's changes were not saved, if they were not."""
        what = f"the changes were not saved within {_SAVE_SECS}s of the stop; {worktree.owner} keeps them"
        problem: MurError | None = MurError("E-GIT-001", what, "`mur-mcp gc` or an apply saves them")
        async with watchdog.over_tidying(_SAVE_SECS):
            try:
                self.host.emit(WorktreeSaved(await save_workspace(self.machine, worktree)))
                problem = None
            except MurError as error:
                problem = error
        return problem

    def _note_aftermath(self, sandbox: Sandbox) -> None:
        left = sandbox.aftermath
        self.denial = (
            f"to reach them, add the refused hosts to {grant_line(left.denied_hosts)}"
            if left.denied_hosts
            else None
        )
        self.host.emit(
            Noted(
                cpu_seconds=left.cpu_seconds,
                peak_memory_bytes=left.peak_memory_bytes,
                killed_leftovers=left.killed_leftovers or None,
                denied_hosts=left.denied_hosts or None,
                tmp_writes=str(tmp_layer_files(self.tmp_layer)) if left.wrote_tmp else None,
            )
        )

    def _warn(self, text: str) -> None:
        self.host.emit(Warned(text))

    def _settle(self, error: BaseException) -> Settlement:
        error = unwrapped(error)
        if isinstance(error, Stopped):
            return Settlement.stopped(error.stop, self.totals.turns)
        if isinstance(error, OSError) and error.errno in DISK_ERRORS:
            error = storage_error(error, self.folder.root)
        with suppress(OSError):
            self.folder.log(
                str(error) if isinstance(error, MurError) else "".join(traceback.format_exception(error))
            )
        if not isinstance(error, MurError):
            log.error("the job in %s met a fault", self.folder.root, exc_info=error)
            error = MurError("E-RUN-099", f"{type(error).__name__}: {error}")
        return Settlement.failed(error)


def _require_unmoved(cwd: Path) -> None:
    """It was checked at dispatch; since then, another job may have removed it or swapped in a link."""
    if not cwd.is_dir():
        raise MurError("E-ARG-004", f"cwd {cwd} does not exist on {os.uname().nodename}")
    if os.path.realpath(cwd) != str(cwd):
        raise MurError("E-ARG-004", f"cwd {cwd} now leads elsewhere, through a symbolic link")


def _advised(settlement: Settlement, advice: str | None) -> Settlement:
    if not advice or advice in (settlement.advice or ""):
        return settlement
    return replace(settlement, advice="\n".join(filter(None, (settlement.advice, advice))))


def _holds_anything(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return True


async def _fire_hooks(session: Session, event: str, fields: Mapping[str, object]) -> HookEffects:
    from mur_mcp.job.artifacts import fire_hooks  # loads wasmtime

    return await fire_hooks(session, event, fields)
