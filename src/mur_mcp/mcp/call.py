"""One tool call: waiting on a run, putting its approvals to the person, and the two forms of the reply."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from mcp import types
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError

from mur_mcp.config.cwd import checked_cwd
from mur_mcp.errors import MurError
from mur_mcp.mcp.arguments import LONGEST_WAIT
from mur_mcp.mcp.bearer import CONNECTION_HEADER
from mur_mcp.mcp.forms import Forms, consent_form, consents, shows_forms
from mur_mcp.records.text import REPLY_BYTES, head_within, inert, short_line
from mur_mcp.runs.job_files import NeedsApproval
from mur_mcp.runs.replies import wording
from mur_mcp.runs.replies.news import only_news
from mur_mcp.runs.replies.status import FEW_JOBS
from mur_mcp.runs.replies.types import Handle, JobStatus, Show, Status
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.store import RunRecord
from mur_mcp.runs.supervisor import Supervisor, Until

MODERN = "2026-07-28"
STARTS_WORK = types.ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=True)
Result = types.CallToolResult | types.InputRequiredResult

# Clients give up on a call that keeps coming back with more forms.
_MOST_ROUNDS, _MOST_FORMS = 5, 8
_ROOTS_SECS = 1
_REMEMBERED_RUNS = 100


def reply(fields: Mapping[str, Any], as_text: Callable[[Mapping[str, Any]], str]) -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=as_text(fields))], structured_content={**fields}
    )


def failure(error: MurError) -> types.CallToolResult:
    text = head_within(inert(str(error)), REPLY_BYTES)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


class Told:
    """What each connection was last told of each run, for the runs that were asked about most recently."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Path], tuple[Status, dict[int, JobStatus]]] = {}

    def tell(self, connection: str, run: RunRecord, status: Status, *, only_new: bool) -> Status:
        earlier, jobs = self._known.pop((connection, run.folder), (None, {}))
        self._known[connection, run.folder] = status, jobs | {job["job"]: job for job in status["jobs"]}
        if len(self._known) > _REMEMBERED_RUNS:
            del self._known[next(iter(self._known))]
        return only_news(status, run, earlier, jobs) if only_new and earlier else status


@dataclass(frozen=True)
class ClientCall:
    """One call of a tool, with the way back to its client: for progress, forms and the client's roots."""

    supervisor: Supervisor
    context: Context[Any, Any]
    forms: Forms
    told: Told

    async def dispatch_and_wait(
        self, options: Mapping[str, Any], jobs: Sequence[JobRequest], run_id: str | None, seconds: float
    ) -> Result:
        show: Show = "problems" if len(jobs) > FEW_JOBS else "all"
        if self.begun:
            return await self.wait_for_status(self.begun, seconds, show=show)
        handle = await self.supervisor.dispatch(self.supervisor.request(**options), jobs, run_id)
        return await self.follow(handle, seconds, show)

    @property
    def begun(self) -> str:
        """The run of a call that the client repeats to bring a person's answers. That must start nothing."""
        return (self.context.request_state or "").partition(" ")[0]

    async def follow(self, handle: Handle, seconds: float, show: Show = "all") -> Result:
        """The status if the run ends or needs its caller in time, and else the handle."""
        if not seconds:
            return reply(handle, wording.handle_text)
        status = await self._wait(handle["run_id"], seconds, None, "end", show)
        if not isinstance(status, dict):
            return status
        stirred = "ready" in status or any("question" in job or "wrong_port" in job for job in status["jobs"])
        if status["state"] == "running" and status["liveness"] != "dead" and not stirred:
            return reply(handle, wording.handle_text)
        return self._tell(status, show, waited=False)

    async def wait_for_status(
        self, run_id: str, seconds: float, cursor: str | None = None, until: Until = "end", show: Show = "all"
    ) -> Result:
        status = await self._wait(run_id, seconds, cursor, until, show)
        return self._tell(status, show, waited=bool(seconds)) if isinstance(status, dict) else status

    async def approves(self, refusal: NeedsApproval) -> bool | types.InputRequiredResult:
        """Whether the person allows it, where the client can ask them."""
        context, form = self.context, consent_form(refusal.question)
        if not shows_forms(context.client_capabilities):
            return False
        if context.protocol_version != MODERN:
            return consents(await self._elicit(form, time.monotonic() + LONGEST_WAIT))
        if context.input_responses:
            return consents(context.input_responses.get(refusal.key))
        return types.InputRequiredResult(input_requests={refusal.key: form})

    def _tell(self, status: Status, show: Show, *, waited: bool) -> Result:
        # Over stateless HTTP nothing tells one client from another, unless our bridge names itself.
        request = self.context.request_context.request
        connection = (
            request.headers.get(CONNECTION_HEADER, request.headers.get("mcp-session-id"))
            if request
            else "stdio"
        )
        if connection:
            only_new = waited and show != "details" and status["liveness"] in ("alive", "stalled")
            run = self.supervisor.store.run(status["run_id"])
            status = self.told.tell(connection, run, status, only_new=only_new)
        return reply(status, partial(wording.status_text, details=show == "details"))

    async def _wait(
        self, run_id: str, seconds: float, cursor: str | None, until: Until, show: Show
    ) -> Status | types.InputRequiredResult:
        context, started = self.context, time.monotonic()

        async def report(run: RunRecord) -> None:
            counts = wording.counts_text(self.supervisor.store.counts(run.key))
            message = f"turn/heartbeat · run {run.id}: {counts}"
            await context.report_progress(time.monotonic() - started, None, message)

        if context.input_responses:
            await self.forms.deliver(run_id, context.input_responses)
        while True:
            left = max(0, started + seconds - time.monotonic())
            status = await self.supervisor.status(run_id, left, cursor, report, until=until, show=show)
            blocked = "blocked" in status["counts"]
            forms = self.forms.open(run_id, context.client_capabilities, "approval") if blocked else {}
            if forms and context.protocol_version == MODERN:
                if (rounds := int((context.request_state or "0").rpartition(" ")[2])) < _MOST_ROUNDS:
                    asked, state = dict(islice(forms.items(), _MOST_FORMS)), f"{run_id} {rounds + 1}"
                    return types.InputRequiredResult(input_requests={**asked}, request_state=state)
            elif forms and await self._ask_now(run_id, *next(iter(forms.items())), started + LONGEST_WAIT):
                continue
            if self._failed_in_an_empty_folder(status):
                folder = short_line(await self._project_folder(), 200)
                status["hint"] = "it ran in an empty folder; if it needs the project, pass cwd"
                status["hint"] += f"={folder}" if folder else ""
            return status

    async def _ask_now(self, run_id: str, question_id: str, form: types.ElicitRequest, by: float) -> bool:
        """False if the person has not answered by the time that the call must return."""
        self.forms.dismissed.add(question_id)  # so that two waits do not show it twice
        try:
            response = await self._elicit(form, by)
        finally:
            self.forms.dismissed.discard(question_id)
        await self.forms.deliver(run_id, {question_id: response})
        return response is not None and question_id not in self.forms.dismissed

    async def _elicit(self, form: types.ElicitRequest, by: float) -> types.ElicitResult | None:
        asked, context, response = form.params, self.context, None
        assert isinstance(asked, types.ElicitRequestFormParams)
        with suppress(MCPError), anyio.move_on_after(by - time.monotonic()):
            response = await context.session.elicit_form(
                asked.message, asked.requested_schema, context.request_id
            )
        return response

    def _failed_in_an_empty_folder(self, status: Status) -> bool:
        failed = [job["job"] for job in status["jobs"] if job["state"] == "failed" and "error" not in job]
        run = (store := self.supervisor.store).run(status["run_id"])
        if failed and run.fleet:
            return not store.request(run).cwd
        return not all(job.cwd for job in store.jobs_numbered(run.key, failed))

    async def _project_folder(self) -> str | None:
        """Clients declare it as a root, or start the server in it."""
        candidates, client, catalog = [], self.context.client_capabilities, self.supervisor.catalog()
        # The newer protocol asks for roots only by making the client repeat its call.
        if self.context.protocol_version != MODERN and client and client.roots:
            with suppress(MCPError, ValueError), anyio.move_on_after(_ROOTS_SECS):
                listed = await self.context.session.send_request(
                    types.ListRootsRequest(), types.ListRootsResult
                )
                candidates = [unquote(urlsplit(str(root.uri)).path) for root in listed.roots]
        for candidate in (*candidates, "."):
            with suppress(MurError, OSError):
                return str(checked_cwd(os.path.abspath(candidate), catalog.home, catalog.settings.roots))
        return None
