"""One attempt from spec to settlement. Nothing that goes wrong in it leaves as an exception."""

import logging
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.hosts import grant_line
from mur_mcp.errors import DISK_ERRORS, MurError, Refusal, quoted, storage_error, unwrapped
from mur_mcp.job.admission import sandbox_spec
from mur_mcp.job.commands import run_command
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import (
    JobHost,
    JobSpec,
    Noted,
    Settlement,
    Stop,
    Stopped,
    Warned,
    WorkspaceOpened,
    WorkspaceSaved,
)
from mur_mcp.job.session import HookEffects, Session, Totals
from mur_mcp.job.watchdog import Baseline, DiskQuota, Watchdog
from mur_mcp.records.folder import JobFolder, Trace, elapsed_ms, remove_tree, uuid7_hex
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.policy import Aftermath
from mur_mcp.workspace.workspace import Workspace

# What a job that was told to stop still has for saving its changes.
_SAVE_SECS = 5
_EXIT_STATUS = {"done": "ok", "failed": "failed", "stopped": "canceled"}
# Does a task with one kind of capsule. The last argument is the caller's word on a resumed job.
_Runner = Callable[[Session, str, str | None], Awaitable[Settlement]]

log = logging.getLogger(__name__)


async def run_job(spec: JobSpec, host: JobHost, machine: Machine) -> None:
    host.emit(await _Attempt(spec, host, machine).run())


class _Attempt:
    """Owns a job's records, workspace and sandbox, and ends them in order however the work ends."""

    def __init__(self, spec: JobSpec, host: JobHost, machine: Machine) -> None:
        self.spec, self.host, self.machine = spec, host, machine
        self.folder = JobFolder(spec.folder)
        self.workspace = Workspace(machine, spec.folder, spec.place, lambda text: host.emit(Warned(text)))
        self.totals = Totals(turns=spec.iterations)
        # How the work itself ended, if it did. That stands though a stop came at the same moment.
        self.ending: Settlement | None = None
        self.denial: str | None = None

    async def run(self) -> Settlement:
        started = time.monotonic()
        try:
            self.folder.create()
            with Trace(self.folder.trace) as trace, OutputLog(self.folder.result) as output:
                watchdog = Watchdog(self.spec, self.host, self.machine, trace)
                async with watchdog.over_work():
                    try:
                        await self._work(watchdog, trace, output)
                    except Exception as error:
                        self.ending = self._settle(error)
                settlement = _advised(self._verdict(watchdog.interruption), self.denial)
                settlement = await self._tidy(watchdog, settlement)
                trace.write(
                    "session_end",
                    **self.totals.as_fields(),
                    duration_ms=elapsed_ms(started),
                    exit_status=_exit_status(settlement),
                    stop_reason=settlement.stop and settlement.stop.reason,
                    settlement=settlement.card,
                )
        except Exception as error:
            return self._settle(error)
        return replace(settlement, iterations=self.totals.turns, output_bytes=output.total)

    async def _work(self, watchdog: Watchdog, trace: Trace, output: OutputLog) -> None:
        """Finds the job its files, confines it, and runs its capsule."""
        spec, machine, folder, sandbox = self.spec, self.machine, self.folder, None
        await self._await_approval()
        files = spec.capsule.manifest.capabilities.filesystem
        placement = await self.workspace.open(
            self._put_on_record, deny=files.deny + spec.secrets.files, read_only="." in files.read_only
        )
        try:
            async with AsyncExitStack() as stack:
                gauge = stack.enter_context(machine.disk.gauge(placement.on_host))
                baseline: Baseline = placement.given_bytes
                if baseline is None and not placement.is_large:
                    baseline = await gauge.at_start()
                confined = machine.host.sandbox(sandbox_spec(spec, folder, placement))
                sandbox = await stack.enter_async_context(confined)
                measured = dict.fromkeys(placement.measured, f"work{' (growth)' * (baseline != 0)}")
                measured |= {each: each.name for each in (folder.home, folder.tmp, folder.root / "cli")}
                measured[placement.tmp_layer] = "/tmp"
                limit = spec.capsule.manifest.capabilities.resources.workdir_max_bytes
                measured |= {each: f"the project's {each.name}" for each in sandbox.lasting_folders}
                watchdog.quota = DiskQuota(
                    limit, measured, baseline, sandbox.close_to_processes, folder.log, sandbox.lasting_folders
                )
                parts = (self.host, machine, folder, trace, sandbox, output)
                session = Session(
                    spec, spec.capsule, *parts, _run_task, _fire_hooks, watchdog.typed_line, self.totals
                )
                ending = await _run_session(session)
                self.ending = _advised(ending, placement.advice) if ending.state == "failed" else ending
        finally:
            if sandbox:
                self._note_aftermath(sandbox.aftermath)

    async def _await_approval(self) -> None:
        if (question := self.spec.approval) and not (answer := await self.host.ask(question)).approved:
            wanted = ", ".join(f"{kind} {quoted(value, 300)}" for kind, value in question.grants.pairs())
            raise Refusal(f"the grants were not approved: {wanted}", answer.text or "go on without them")

    async def _put_on_record(self, folder: Path, number: int, project: Path) -> None:
        self.host.emit(WorkspaceOpened(folder, number, project))
        await self.host.recorded()

    def _verdict(self, interruption: Stop | Settlement | None) -> Settlement:
        if isinstance(interruption, Settlement):
            return interruption
        if self.ending:
            return self.ending
        assert interruption
        return Settlement.stopped(interruption, self.totals.turns)

    async def _tidy(self, watchdog: Watchdog, settlement: Settlement) -> Settlement:
        what = f"the changes were not saved within {_SAVE_SECS}s of the stop; {self.folder.root} keeps them"
        unsaved: MurError | None = MurError("E-GIT-001", what, "`mur-mcp gc` or an apply saves them")
        async with watchdog.over_tidying(_SAVE_SECS):
            try:
                if saved := await self.workspace.close():
                    self.host.emit(WorkspaceSaved(*saved))
                unsaved = None
            except MurError as error:
                unsaved = error
        if unsaved and settlement.state == "done":
            settlement = replace(Settlement.failed(unsaved), exit_code=settlement.exit_code)
        elif unsaved:
            self.host.emit(Warned(str(unsaved)))
        # An empty one stays: freeing its block can cost more than all the rest of a short job.
        with suppress(OSError):
            if not os.listdir(self.folder.tmp):
                return settlement
        await self.machine.in_thread(remove_tree, self.folder.tmp)
        return settlement

    def _note_aftermath(self, left: Aftermath) -> None:
        if left.denied_hosts:
            self.denial = f"to reach them, add the refused hosts to {grant_line(left.denied_hosts)}"
        self.host.emit(
            Noted(
                cpu_seconds=left.cpu_seconds,
                peak_memory_bytes=left.peak_memory_bytes,
                killed_leftovers=left.killed_leftovers or None,
                denied_hosts=left.denied_hosts or None,
                tmp_writes=str(left.tmp_folder) if left.tmp_folder else None,
                tmp_files=dict(left.tmp_files) or None,
            )
        )
        if not left.astray:
            return
        if left.astray_is_own and self.ending and self.ending.state == "done":
            self.ending = replace(Settlement.failed(left.astray), exit_code=self.ending.exit_code)
        else:
            self.host.emit(Warned(str(left.astray)))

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


def _advised(settlement: Settlement, advice: str | None) -> Settlement:
    if not advice or advice in (settlement.advice or ""):
        return settlement
    return replace(settlement, advice="\n".join(filter(None, (settlement.advice, advice))))


def _exit_status(settlement: Settlement) -> str:
    """Murmur's word for the ending."""
    if settlement.stop and settlement.stop.reason == "max_turns":
        return "max_turns_reached"
    return _EXIT_STATUS[settlement.state]


async def _run_session(session: Session) -> Settlement:
    """The job's own task, between the records and hooks of its start and end."""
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
        containment_achieved=session.sandbox.containment,
        effective_grants=session.sandbox.effective_grants,
    )
    await session.fire("stage", shell_allow=list(manifest.capabilities.shell.allow))
    await session.fire(
        "session-start", **identity, session_id=session.trace.session_id, capabilities=capsule.tools
    )
    settlement = await _run_task(session, session.spec.task)
    ending = {"duration_ms": elapsed_ms(started), "exit_status": _exit_status(settlement)}
    await session.fire("session-end", **session.totals.as_fields(), **ending)
    return settlement


async def _run_task(session: Session, task: str) -> Settlement:
    started, task_id = time.monotonic(), f"tsk_{uuid7_hex()}"
    source = "spawn" if session.nested else "job"
    facts = {"task_id": task_id, "context_id": session.trace.session_id, "source": source}
    session.trace.write("task_start", **facts, capsule_name=session.capsule.name)
    await session.fire("task-start", **facts, input_bytes=len(task.encode()))
    status, run = "canceled", _runner_for(session.capsule)
    try:
        settlement = await run(session, task, None if session.nested else session.spec.message)
        status = _exit_status(settlement)
        # A hook may send an agent back to work; the job's own bounds end that loop.
        while again := (await session.fire("task-end", task_id=task_id, exit_status=status)).reopen_task:
            if session.capsule.kind != "agent" or settlement.state != "done":
                break
            settlement = await run(session, task, again)
            status = _exit_status(settlement)
    except Exception:
        status = "failed"
        raise
    finally:
        ending = {"exit_status": status, "duration_ms": elapsed_ms(started), "turns": session.totals.turns}
        session.trace.write("task_end", task_id=task_id, **ending)
    return settlement


def _runner_for(capsule: Capsule) -> _Runner:
    """Each is imported on first use, since most servers run only commands."""
    if capsule.kind == "command":
        return run_command
    if capsule.agent_cli:
        from mur_mcp.job.agent_cli.runner import run_agent_cli

        return run_agent_cli
    if capsule.kind == "agent":
        from mur_mcp.job.agent.loop import run_loop

        return run_loop
    from mur_mcp.job.artifacts import run_script, run_tool

    return run_script if capsule.kind == "script" else run_tool


async def _fire_hooks(session: Session, event: str, fields: Mapping[str, object]) -> HookEffects:
    from mur_mcp.job.artifacts import fire_hooks  # loads wasmtime

    return await fire_hooks(session, event, fields)
