"""A call that waits on a run: it reports progress, and puts approvals to the person if the client can."""

import time
from typing import Any

import anyio
from mcp.shared.exceptions import MCPError
from mcp.types import CallToolResult, InputRequiredResult

from mur_mcp.runs.replies import wording
from mur_mcp.runs.store.reader import JobRecord, RunRecord
from mur_mcp.server import forms
from mur_mcp.server.arguments import LONGEST_WAIT
from mur_mcp.server.call import MODERN, Call, reply

# Clients give up on a call that keeps coming back with more forms.
_MOST_ROUNDS = 5
_MOST_FORMS = 8


def continued_run(call: Call) -> str | None:
    """The run that this call began, if the client is repeating it with a person's answers."""
    return (call.context.request_state or "").partition(" ")[0] or None


async def wait_for_status(
    call: Call, run_id: str, seconds: float, cursor: str | None = None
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
        status = await supervisor.status(run_id, max(0, started + seconds - time.monotonic()), cursor, report)
        askers = _awaiting_approval(call, status)
        if askers and context.protocol_version == MODERN:
            rounds = int((context.request_state or "0").rpartition(" ")[2])
            if rounds < _MOST_ROUNDS:
                asked = forms.requests(run_id, askers[:_MOST_FORMS])
                return InputRequiredResult(input_requests={**asked}, request_state=f"{run_id} {rounds + 1}")
        elif askers and await _ask_now(call, run_id, askers[0], started + LONGEST_WAIT - time.monotonic()):
            continue
        return reply(status, wording.status_text)


def _awaiting_approval(call: Call, status: dict[str, Any]) -> list[JobRecord]:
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
