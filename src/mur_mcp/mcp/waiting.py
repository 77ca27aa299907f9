"""A call that waits on a run: it reports progress, and puts approvals to the person if the client can."""

import time
from collections.abc import Sequence

import anyio
from mcp.shared.exceptions import MCPError
from mcp.types import CallToolResult, InputRequiredResult

from mur_mcp.mcp import forms
from mur_mcp.mcp.arguments import LONGEST_WAIT
from mur_mcp.mcp.call import MODERN, Call, reply
from mur_mcp.mcp.project_folder import empty_folder_hint
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.status import FEW_JOBS
from mur_mcp.runs.replies.types import Show, Status
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store import JobRecord, RunRecord
from mur_mcp.runs.supervisor import Until

# Clients give up on a call that keeps coming back with more forms.
_MOST_ROUNDS = 5
_MOST_FORMS = 8


async def dispatch_and_wait(
    call: Call, request: RunRequest, jobs: Sequence[JobRequest], run_id: str | None, seconds: float
) -> CallToolResult | InputRequiredResult:
    """The status if the run ends or needs its caller in time, and else the handle."""
    show: Show = "problems" if len(jobs) > FEW_JOBS else "all"
    # A client repeats a call to bring a person's answers, and that must start nothing.
    if begun := (call.context.request_state or "").partition(" ")[0]:
        return await wait_for_status(call, begun, seconds, show=show)
    handle = await call.supervisor.dispatch(request, jobs, run_id)
    if seconds:
        result = await wait_for_status(call, handle["run_id"], seconds, show=show)
        status = result.structured_content if isinstance(result, CallToolResult) else None
        if not status or status["state"] != "running" or "ready" in status or "blocked" in status["counts"]:
            return result
    return reply(handle, wording.handle_text)


async def wait_for_status(
    call: Call,
    run_id: str,
    seconds: float,
    cursor: str | None = None,
    until: Until = "end",
    show: Show = "all",
) -> CallToolResult | InputRequiredResult:
    supervisor, context, started = call.supervisor, call.context, time.monotonic()

    async def report(run: RunRecord) -> None:
        counts = wording.counts_text(supervisor.store.counts(run.key))
        await context.report_progress(
            time.monotonic() - started, None, f"turn/heartbeat · run {run.id}: {counts}"
        )

    if context.input_responses:
        await forms.deliver(supervisor, run_id, context.input_responses, call.dismissed)
    while True:
        left = max(0, started + seconds - time.monotonic())
        status = await supervisor.status(run_id, left, cursor, report, until=until, show=show)
        askers = _awaiting_approval(call, status)
        if askers and context.protocol_version == MODERN:
            rounds = int((context.request_state or "0").rpartition(" ")[2])
            if rounds < _MOST_ROUNDS:
                asked = forms.requests(run_id, askers[:_MOST_FORMS])
                return InputRequiredResult(input_requests={**asked}, request_state=f"{run_id} {rounds + 1}")
        elif askers and await _ask_now(call, run_id, askers[0], started + LONGEST_WAIT - time.monotonic()):
            continue
        if hint := await empty_folder_hint(call, status):
            status["hint"] = hint
        return reply(status, wording.status_text)


def _awaiting_approval(call: Call, status: Status) -> list[JobRecord]:
    if "blocked" not in status["counts"] or not forms.can_show_forms(call.context.client_capabilities):
        return []
    askers = call.supervisor.questions(status["run_id"])
    return [
        job for job in askers if job.question_kind == "approval" and job.question_id not in call.dismissed
    ]


async def _ask_now(call: Call, run_id: str, asker: JobRecord, seconds: float) -> bool:
    """False if the person has not answered by the time that the call must return."""
    form, question_id = forms.form(run_id, asker), asker.question_id or ""
    call.dismissed.add(question_id)  # so that two waits do not show it twice
    try:
        with anyio.move_on_after(seconds) as waited:
            response = await call.context.session.elicit_form(
                form.message, form.requested_schema, call.context.request_id
            )
    except MCPError:
        return False
    finally:
        call.dismissed.discard(question_id)
    if waited.cancelled_caught:
        return False
    await forms.deliver(call.supervisor, run_id, {question_id: response}, call.dismissed)
    return question_id not in call.dismissed
