"""Lifecycle hooks. They start with no grants, and their failure is logged without failing the job."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mur_mcp.config.capabilities import ComponentLimits
from mur_mcp.config.capsule import Artifact, Capsule
from mur_mcp.errors import MurError, warning
from mur_mcp.job.artifacts.tools import Artifacts, work_mount
from mur_mcp.job.session import HookEffects, Session
from mur_mcp.models.messages import Message
from mur_mcp.wasm.call import Export, GuestGrants, require_hook_version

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


def _grants(artifacts: Artifacts, hook: Artifact) -> GuestGrants:
    own, shared = hook.entry.capabilities, artifacts.capsule.manifest.capabilities.limits
    scopes: list[ComponentLimits] = [own.limits, shared] if own else [shared]
    declared = (limits.deadline_seconds for limits in scopes if "deadline_seconds" in limits.model_fields_set)
    limits = shared.model_copy(update={"deadline_seconds": next(declared, _DEFAULT_DEADLINE_SECS)})
    printed = partial(artifacts.folder.append_log, f"hook-{hook.name}")
    if not own:
        return GuestGrants(limits, on_printed=printed)
    sandbox = artifacts.sandbox.narrowed(own)
    mounts = [work_mount(sandbox)] if own.filesystem.scope else []
    return GuestGrants(limits, mounts, sandbox.granted_variables(), on_printed=printed)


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
        answer = await artifacts.call(export, [record], _grants(artifacts, hook))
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
