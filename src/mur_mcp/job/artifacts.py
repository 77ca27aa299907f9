"""A capsule's artifacts at work in its job: tools, a script and lifecycle hooks.

A component gets no more than the job's sandbox grants, and a hook starts with nothing. A script finds its
task in task.md, and leaves its result in out/result.txt. A hook's failure is logged, and the job goes on.
"""

import json
import os
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from mur_mcp.config.capabilities import Capabilities, ComponentLimits
from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import MurError, Refusal, quoted, warning
from mur_mcp.files import try_lock
from mur_mcp.job.seam import Settlement
from mur_mcp.job.session import Approvals, HookEffects, Session, Totals
from mur_mcp.models.messages import Message
from mur_mcp.process.process import Exit
from mur_mcp.records.folder import JobFolder, Trace, elapsed_ms
from mur_mcp.records.logs import CAP_BYTES, OutputLog
from mur_mcp.sandbox.sandbox import Sandbox
from mur_mcp.wasm.call import Addresser, CallDeadline, Export, GuestGrants, Preopen, require_hook_version
from mur_mcp.wasm.runtime import Runtime

if TYPE_CHECKING:
    from mur_mcp.sandbox.network.gateway import Gateway


def work_mount(sandbox: Sandbox) -> Preopen:
    return Preopen(sandbox.cwd, ".", sandbox.whole_folder_is_writable())


@dataclass(frozen=True)
class ToolResult:
    """What a tool artifact answered."""

    # Murmur's tool-result record.
    fields: dict[str, Any]
    # A native tool's.
    exit: Exit | None = None

    @property
    def passed(self) -> bool:
        return bool(self.fields.get("status") == "passed")

    @property
    def text(self) -> str:
        fields = self.fields
        notes = ["[the tool truncated its result]"] * bool(fields.get("truncated"))
        notes += [f"[more in {fields['data_path']}]"] if fields.get("data_path") else []
        return "\n".join([str(fields.get("data") or fields.get("summary") or ""), *notes])


@dataclass(frozen=True)
class Artifacts:
    """Calls one capsule's components and tools, and puts each call on the job's record."""

    capsule: Capsule
    sandbox: Sandbox
    runtime: Runtime
    folder: JobFolder
    trace: Trace
    request_input: Callable[[str], Awaitable[str]]

    @classmethod
    def of(cls, session: Session) -> "Artifacts":
        runtime, ask = session.machine.wasm, session.request_input
        return cls(session.capsule, session.sandbox, runtime, session.folder, session.trace, ask)

    async def call(self, export: Export, arguments: Sequence[Any], grants: GuestGrants) -> Any:
        nested = self.capsule.kind == "script" and export.role == "tool"
        try:
            return await self.runtime.call(export, arguments, grants, nested=nested)
        except CallDeadline as late:
            timing = {
                "deadline_seconds": grants.limits.deadline_seconds,
                "elapsed_ms": elapsed_ms(late.began),
            }
            facts = {"component": export.name, "role": export.role, "call": export.function}
            self.trace.write("call_deadline", **facts, **timing)
            raise

    async def grants(
        self, sandbox: Sandbox | None, limits: ComponentLimits, *gateways: "Gateway"
    ) -> GuestGrants:
        """The variables, secrets and network of a sandbox, or none. It reaches `gateways` in any case."""
        allowed = sandbox.spec.capabilities if sandbox else Capabilities()
        variables = sandbox.granted_variables() if sandbox else {}
        if allowed.secrets:
            from mur_mcp.sandbox.network.edge import stand_ins

            given, for_secrets = await stand_ins(allowed.secrets)
            variables, gateways = variables | given, (*for_secrets, *gateways)

        @asynccontextmanager
        async def network() -> AsyncIterator[Addresser]:
            from mur_mcp.sandbox.network.edge import component_network  # loads the HTTP libraries

            async with component_network(allowed.network.allow, self.sandbox.note_denied, gateways) as opened:
                yield opened.address

        return GuestGrants(limits, network, env=variables)

    def _sandbox_of(self, artifact: Artifact) -> Sandbox:
        own = artifact.entry.capabilities
        return self.sandbox.narrowed(own) if own else self.sandbox

    async def grants_of(self, artifact: Artifact, *gateways: "Gateway") -> GuestGrants:
        """A tool's or a driver's: the capsule's, cut down by its own entry."""
        own, limits = artifact.entry.capabilities, self.capsule.manifest.capabilities.limits
        if own:
            least = {k: min(getattr(limits, k), getattr(own.limits, k)) for k in own.limits.model_fields_set}
            limits = limits.model_copy(update=least)
        grants = await self.grants(self._sandbox_of(artifact), limits, *gateways)
        return replace(grants, on_printed=partial(self.folder.append_log, f"{artifact.role}-{artifact.name}"))

    async def invoke(self, tool: Artifact, data: str | None) -> ToolResult:
        sandbox = self._sandbox_of(tool)
        if tool.manifest.native:
            return await _invoke_native(sandbox, tool, data, self.folder.logs)
        imports = {"request-input": self.request_input}
        grants = replace(await self.grants_of(tool), mounts=[work_mount(sandbox)], imports=imports)
        result = await self.call(Export(tool.payload, tool.name, "tool"), [{"data": data}], grants)
        if not isinstance(result, dict):
            raise MurError("E-RUN-001", f"{tool.name} did not return a tool-result")
        return ToolResult(result)


async def _invoke_native(sandbox: Sandbox, tool: Artifact, data: str | None, logs: Path) -> ToolResult:
    request = json.dumps({"data": data, "log_path": None}).encode()
    stem = logs / f"tool-{os.urandom(6).hex()}"
    with OutputLog(stem.with_suffix(".log")) as stdout, OutputLog(stem.with_suffix(".err.log")) as stderr:
        process = await sandbox.spawn([str(tool.payload)], stdin=request, split_stderr=True)
        ended = await process.pump(stdout.write, stderr.write)
        printed = stdout.head(CAP_BYTES) or stderr.head(CAP_BYTES)
    try:
        said = json.loads(printed)
        status = said["status"] if said["status"] in ("passed", "failed") else "error"
        summary, data = (
            v if isinstance(v, str | None) else json.dumps(v) for v in (said.get("summary"), said.get("data"))
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        status, summary, data = "error" if ended.code else "passed", None, printed
    fields: dict[str, Any] = {"status": status, "summary": summary, "data": data, "metadata": []}
    return ToolResult({**fields, "truncated": stdout.total > CAP_BYTES}, ended)


async def run_tool(session: Session, task: str, message: str | None = None) -> Settlement:
    tool = session.capsule.artifacts[0]
    await session.approvals.authorize(tool.name, {"data": task})
    result = await Artifacts.of(session).invoke(tool, task)
    session.output.write_text(result.text)
    failure = Settlement("failed", f"✗ failed: {tool.name} reported {result.fields.get('status')}")
    ending = Settlement.done() if result.passed else failure
    if ran := result.exit:
        return replace(ending, exit_code=ran.code, resource_limit=ran.resource_limit, advice=ran.limit_line)
    return ending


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
    grants = await artifacts.grants(sandbox, limits)
    grants = replace(grants, mounts=mounts, imports=imports, on_printed=printed.extend)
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
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, _FOLDER))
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


_DEFAULT_DEADLINE_SECS = 30
# The one event at which each kind of answer means something.
_HONOURED = {"replace-context": "compaction", "reopen-task": "task-end"}


def admit_hooks(capsule: Capsule) -> list[str]:
    warnings = []
    for hook in capsule.artifacts_of("hook"):
        require_hook_version(hook.payload)
        declared = hook.entry.capabilities.limits.model_fields_set if hook.entry.capabilities else set()
        if inert := sorted(declared - {"deadline_seconds"}):
            what = f"hook {hook.name}: capabilities.limits.{', '.join(inert)} has no effect"
            warnings.append(warning("W-SEC-006", what, file=capsule.file.name))
    return warnings


async def _hook_grants(artifacts: Artifacts, hook: Artifact) -> GuestGrants:
    own, shared = hook.entry.capabilities, artifacts.capsule.manifest.capabilities.limits
    scopes: list[ComponentLimits] = [own.limits, shared] if own else [shared]
    declared = (limits.deadline_seconds for limits in scopes if "deadline_seconds" in limits.model_fields_set)
    limits = shared.model_copy(update={"deadline_seconds": next(declared, _DEFAULT_DEADLINE_SECS)})
    printed = partial(artifacts.folder.append_log, f"hook-{hook.name}")
    sandbox = artifacts.sandbox.narrowed(own) if own else None
    mounts = [work_mount(sandbox)] if sandbox and own and own.filesystem.scope else []
    return replace(await artifacts.grants(sandbox, limits), mounts=mounts, on_printed=printed)


def _is_bound(hook: Artifact, event: str) -> bool:
    binding = hook.manifest.binding or "all"
    names = [binding] if isinstance(binding, str) else binding
    return any(name.replace("_", "-").removeprefix("on-") in (event, "all") for name in names)


async def fire_hooks(session: Session, event: str, fields: Mapping[str, Any]) -> HookEffects:
    answers: dict[str, Any] = {}
    for hook in session.capsule.artifacts_of("hook"):
        if _is_bound(hook, event):
            answers = await _call(Artifacts.of(session), hook, event, dict(fields)) | answers
    if context := answers.get("replace-context"):
        # A hook sees tool results as plain text, and so they come back.
        messages = [
            Message(role="assistant" if each["role"] == "assistant" else "user", text=each["content"])
            for each in context
        ]
        return HookEffects(replace_context=messages)
    return HookEffects(reopen_task=answers.get("reopen-task"))


async def _call(artifacts: Artifacts, hook: Artifact, event: str, record: dict[str, Any]) -> dict[str, Any]:
    function, arm = f"on-{event}", "error"
    try:
        export = Export(hook.payload, hook.name, "hook", function)
        answer = await artifacts.call(export, [record], await _hook_grants(artifacts, hook))
    except (MurError, OSError) as error:
        answer = str(error)
    match answer:
        case ("none", _):
            return {}
        case ("artifact", str(text)):
            artifacts.folder.append_log(f"hook-{hook.name}", f"{function}: {text}\n".encode())
            return {}
        case (arm, payload) if _HONOURED.get(arm) == event and hook.manifest.execution_mode == "blocking":
            return {arm: payload}
        case (arm, _):
            answer = f"its answer {arm} has no effect here"
    line = f"{function} failed: {str(answer)[:2000]}"
    artifacts.folder.append_log(f"hook-{hook.name}", f"{line}\n".encode())
    artifacts.folder.log(f"hook {hook.name}: {line}")
    artifacts.trace.write("hook_dispatch_error", hook_name=hook.name, event=function, arm=arm, error=line)
    return {}
