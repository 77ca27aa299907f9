"""One tool call: waiting on a run, putting its questions to the person, and the two forms of the reply."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp.types import (
    CallToolResult,
    ClientCapabilities,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    InputRequiredResult,
    ListRootsRequest,
    ListRootsResult,
    TextContent,
    ToolAnnotations,
)

from mur_mcp.config.cwd import checked_cwd
from mur_mcp.errors import MurError
from mur_mcp.mcp.arguments import LONGEST_WAIT
from mur_mcp.records.text import REPLY_BYTES, head_within, inert, short_line
from mur_mcp.runs.ownership.owners import Answerer
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.status import FEW_JOBS
from mur_mcp.runs.replies.types import Show, Status
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.runs.store import JobRecord, RunRecord
from mur_mcp.runs.supervisor import Supervisor, Until

MODERN = "2026-07-28"
STARTS_WORK = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=True)
Result = CallToolResult | InputRequiredResult


@dataclass(frozen=True)
class ClientCall:
    """What a tool has to work with."""

    supervisor: Supervisor
    context: Context[Any, Any]
    # Questions that a person has dismissed; they are not put again.
    dismissed: set[str]

    @property
    def client_name(self) -> str:
        greeting = self.context.session.client_params
        return greeting.client_info.name if greeting else ""


def reply(fields: Mapping[str, Any], as_text: Callable[[Mapping[str, Any]], str]) -> CallToolResult:
    text = TextContent(type="text", text=as_text(fields))
    return CallToolResult(content=[text], structured_content=dict(fields))


def failure(error: MurError) -> CallToolResult:
    text = head_within(inert(str(error)), REPLY_BYTES)
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)


# Clients give up on a call that keeps coming back with more forms.
_MOST_ROUNDS = 5
_MOST_FORMS = 8


async def dispatch_and_wait(
    call: ClientCall, request: RunRequest, jobs: Sequence[JobRequest], run_id: str | None, seconds: float
) -> Result:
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
    call: ClientCall,
    run_id: str,
    seconds: float,
    cursor: str | None = None,
    until: Until = "end",
    show: Show = "all",
) -> Result:
    supervisor, context, started = call.supervisor, call.context, time.monotonic()

    async def report(run: RunRecord) -> None:
        counts = wording.counts_text(supervisor.store.counts(run.key))
        message = f"turn/heartbeat · run {run.id}: {counts}"
        await context.report_progress(time.monotonic() - started, None, message)

    if context.input_responses:
        await deliver_answers(supervisor, run_id, context.input_responses, call.dismissed)
    while True:
        left = max(0, started + seconds - time.monotonic())
        status = await supervisor.status(run_id, left, cursor, report, until=until, show=show)
        askers = _awaiting_approval(call, status)
        if askers and context.protocol_version == MODERN:
            rounds = int((context.request_state or "0").rpartition(" ")[2])
            if rounds < _MOST_ROUNDS:
                asked = form_requests(run_id, askers[:_MOST_FORMS])
                return InputRequiredResult(input_requests={**asked}, request_state=f"{run_id} {rounds + 1}")
        elif askers and await _ask_now(call, run_id, askers[0], started + LONGEST_WAIT - time.monotonic()):
            continue
        if hint := await _empty_folder_hint(call, status):
            status["hint"] = hint
        return reply(status, wording.status_text)


def _awaiting_approval(call: ClientCall, status: Status) -> list[JobRecord]:
    if "blocked" not in status["counts"] or not can_show_forms(call.context.client_capabilities):
        return []
    askers = call.supervisor.questions(status["run_id"])
    return [
        job for job in askers if job.question_kind == "approval" and job.question_id not in call.dismissed
    ]


async def _ask_now(call: ClientCall, run_id: str, asker: JobRecord, seconds: float) -> bool:
    """False if the person has not answered by the time that the call must return."""
    form, question_id = _form(run_id, asker), asker.question_id or ""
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
    await deliver_answers(call.supervisor, run_id, {question_id: response}, call.dismissed)
    return question_id not in call.dismissed


_SHOWN_CHARS = 8000
_FIELDS = {
    "approval": {"approve": {"type": "boolean", "title": "Allow this call", "default": True}},
    "input": {"answer": {"type": "string", "title": "Answer"}},
}


def can_show_forms(capabilities: ClientCapabilities | None) -> bool:
    elicitation = capabilities.elicitation if capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def _form(run_id: str, asker: JobRecord) -> ElicitRequestFormParams:
    question = inert(asker.question or "")
    if len(question) > _SHOWN_CHARS:
        rest = f"{len(question) - _SHOWN_CHARS} more characters; `mur-mcp approve {run_id}` shows them all"
        question = f"{question[:_SHOWN_CHARS]}… [{rest}]"
    schema = {"type": "object", "properties": _FIELDS[asker.question_kind or "input"]}
    return ElicitRequestFormParams(
        message=f"Run {run_id}, job {asker.job}: {question}", requested_schema=schema
    )


def form_requests(run_id: str, askers: list[JobRecord]) -> dict[str, ElicitRequest]:
    return {asker.question_id or "": ElicitRequest(params=_form(run_id, asker)) for asker in askers}


async def deliver_answers(
    supervisor: Supervisor, run_id: str, responses: Mapping[str, object], dismissed: set[str]
) -> None:
    """A form that was closed leaves its question open."""
    for asker in supervisor.questions(run_id):
        response = responses.get(asker.question_id or "")
        if not isinstance(response, ElicitResult):
            continue
        if response.action == "cancel":
            dismissed.add(asker.question_id or "")
            continue
        content = response.content or {}
        approved = response.action == "accept" and content.get("approve", True) is True
        # A client with nobody to ask declines by itself.
        by: Answerer = "person" if response.action == "accept" else "client"
        answer = content.get("answer", "No answer was given: the question was declined.")
        text = str(answer) if asker.question_kind == "input" else None
        # Somebody may have answered from the command line meanwhile.
        with suppress(MurError):
            await supervisor.answer(run_id, asker, approved=approved, text=text, by=by)


_ROOTS_SECS = 1


async def _empty_folder_hint(call: ClientCall, status: Status) -> str | None:
    failed = [job["job"] for job in status["jobs"] if job["state"] == "failed" and "error" not in job]
    if not failed:
        return None
    store = call.supervisor.store
    run = store.run(status["run_id"])
    if store.request(run).cwd if run.fleet else all(job.cwd for job in store.jobs_numbered(run.key, failed)):
        return None
    folder = short_line(await _project_folder(call), 200)
    return f"it ran in an empty folder; if it needs the project, pass cwd{f'={folder}' if folder else ''}"


async def _project_folder(call: ClientCall) -> str | None:
    """Clients declare it as a root, or start the server in it."""
    candidates = await _roots(call)
    with suppress(OSError):
        candidates.append(os.getcwd())
    catalog = call.supervisor.catalog()
    for candidate in candidates:
        with suppress(MurError):
            return str(checked_cwd(candidate, catalog.home, catalog.settings.roots))
    return None


async def _roots(call: ClientCall) -> list[str]:
    """The newer protocol asks for them only by making the client repeat its call."""
    capabilities = call.context.client_capabilities
    if call.context.protocol_version != MODERN and capabilities and capabilities.roots:
        with suppress(MCPError, ValueError), anyio.move_on_after(_ROOTS_SECS):
            listed = await call.context.session.send_request(ListRootsRequest(), ListRootsResult)
            return [unquote(urlsplit(str(root.uri)).path) for root in listed.roots]
    return []
