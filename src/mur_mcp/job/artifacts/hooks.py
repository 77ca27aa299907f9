"""Lifecycle hooks. They start with no grants, and their failure is logged without failing the job."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mur_mcp.config.capabilities import ComponentLimits
from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import MurError, warning
from mur_mcp.job.artifacts.calling import call_component, work_mount
from mur_mcp.job.session import HookEffects, Session
from mur_mcp.wasm import Grants, require_hook_version

_DEFAULT_DEADLINE_SECS = 30
# The one event at which each kind of answer means something.
_HONOURED = {"replace-context": "compaction", "reopen-task": "task-end"}


def _hooks(capsule: Capsule) -> list[Artifact]:
    return [artifact for artifact in capsule.artifacts if artifact.role == "hook"]


def admit_hooks(capsule: Capsule) -> list[str]:
    warnings = []
    for hook in _hooks(capsule):
        require_hook_version(hook.payload)
        declared = hook.entry.capabilities.limits.model_fields_set if hook.entry.capabilities else set()
        if inert := sorted(declared - {"deadline_seconds"}):
            what = f"hook {hook.name}: capabilities.limits.{', '.join(inert)} has no effect"
            warnings.append(warning("W-SEC-006", what, file=capsule.file.name))
    return warnings


def _grants(session: Session, hook: Artifact) -> Grants:
    own, shared = hook.entry.capabilities, session.capsule.manifest.capabilities.limits
    scopes: list[ComponentLimits] = [own.limits, shared] if own else [shared]
    declared = (limits.deadline_seconds for limits in scopes if "deadline_seconds" in limits.model_fields_set)
    limits = shared.model_copy(update={"deadline_seconds": next(declared, _DEFAULT_DEADLINE_SECS)})
    printed = partial(session.folder.append_log, f"hook-{hook.name}")
    if not own:
        return Grants(limits, on_printed=printed)
    sandbox = session.sandbox.narrowed(own)
    mounts = [work_mount(sandbox)] if own.filesystem.scope else []
    return Grants(limits, mounts, sandbox.granted_variables(), on_printed=printed)


def _is_bound(hook: Artifact, event: str) -> bool:
    binding = hook.manifest.binding or "all"
    names = [
        name.replace("_", "-").removeprefix("on-")
        for name in ([binding] if isinstance(binding, str) else binding)
    ]
    return event in names or "all" in names


async def fire_hooks(session: Session, event: str, fields: Mapping[str, Any]) -> HookEffects:
    record = dict(fields)
    if "messages" in record:
        record["messages"] = [
            {"role": message.role, "content": message.text} for message in record["messages"]
        ]
    answers: dict[str, Any] = {}
    for hook in _hooks(session.capsule):
        if _is_bound(hook, event):
            answers = await _call(session, hook, event, record) | answers
    if context := answers.get("replace-context"):
        from mur_mcp.models import Message

        # A hook sees tool results as plain text, and so they come back.
        messages = [
            Message(role="assistant" if each["role"] == "assistant" else "user", text=each["content"])
            for each in context
        ]
        return HookEffects(replace_context=messages)
    return HookEffects(reopen_task=answers.get("reopen-task"))


async def _call(session: Session, hook: Artifact, event: str, record: dict[str, Any]) -> dict[str, Any]:
    function, arm = f"on-{event}", "error"
    try:
        answer = await call_component(
            session, hook.payload, hook.name, "hook", function, [record], _grants(session, hook)
        )
    except (MurError, OSError) as error:
        answer = str(error)
    match answer:
        case ("none", _):
            return {}
        case ("artifact", str(text)):
            session.folder.append_log(f"hook-{hook.name}", f"{function}: {text}\n".encode())
            return {}
        case (arm, payload) if _HONOURED.get(arm) == event and hook.manifest.execution_mode == "blocking":
            return {arm: payload}
        case (arm, _):
            answer = f"its answer {arm} has no effect here"
    line = f"{function} failed: {str(answer)[:2000]}"
    session.folder.append_log(f"hook-{hook.name}", f"{line}\n".encode())
    session.folder.log(f"hook {hook.name}: {line}")
    session.trace.write("hook_dispatch_error", hook_name=hook.name, event=function, arm=arm, error=line)
    return {}
