"""Serves one request of the page, with the authority of the supervisor that it is given."""

import logging

from mur_mcp.errors import MurError, quoted, storage_error
from mur_mcp.page import diffs, logs, requests, turns
from mur_mcp.page.requests import Json
from mur_mcp.page.views import Views
from mur_mcp.records.text import inert
from mur_mcp.runs.planning import access
from mur_mcp.runs.replies.types import AppliedChanges
from mur_mcp.runs.request import check_text, checked_limits
from mur_mcp.runs.supervisor import Supervisor

_FILES_NAMED = 10

log = logging.getLogger(__name__)


async def serve_request(supervisor: Supervisor, fields: object) -> Json:
    """Raises nothing but MurError."""
    request = requests.parse(fields)
    try:
        await supervisor.store.db.catch_up()
        if isinstance(request, requests.Action):
            return await _act(supervisor, request)
        return await _read(supervisor, request)
    except MurError:
        raise
    except OSError as error:
        raise storage_error(error) from None
    except Exception as error:
        log.exception("the page's %s failed", request.op)
        raise MurError("E-RUN-099", quoted(error, 300)) from None


async def _read(supervisor: Supervisor, request: requests.Read) -> Json:
    views, store, in_thread = Views(supervisor), supervisor.store, supervisor.machine.in_thread
    match request:
        case requests.ListRuns():
            return views.runs(request)
        case requests.ShowRun():
            return views.run(request)
        case requests.ShowJob():
            return views.job(request)
        case requests.ShowChannel():
            return views.channel(request)
        case requests.Compare():
            view, files = views.candidates(request)
            return view | {"changes": [await in_thread(diffs.changed_files, file) for file in files]}
        case requests.ShowTurns():
            # The conversation holds what `trace.capture` keeps from a model.
            source = turns.source(store, request, whole=supervisor.via == "cli")
            return await in_thread(turns.read_steps, source, request)
        case requests.ReadLog():
            return await in_thread(logs.read_window, logs.locate(store, request), request)
        case requests.SearchLog():
            return await in_thread(logs.search, logs.locate(store, request), request.find)
        case requests.ListChanges():
            return await in_thread(diffs.changed_files, logs.locate(store, request))


async def _act(supervisor: Supervisor, action: requests.Action) -> Json:
    subject = "The run" if action.job is None else f"Job {action.job}"
    match action:
        case requests.Answer():
            return _result(await _answer(supervisor, action))
        case requests.Cancel():
            run = supervisor.store.run(action.run)
            if (run if action.job is None else supervisor.store.job(run, action.job)).ended_at:
                raise MurError("E-ARG-006", f"{subject.lower()} had ended already", "nothing was stopped")
            await supervisor.cancel(action.run, action.job)
            return _result(f"{subject} is cancelled. Its output so far is kept.")
        case requests.Resume():
            limits = checked_limits(action.deadline, None, action.cost_usd)
            handle = await supervisor.resume(
                action.run, action.job, action.message, limits, failed=action.failed
            )
            said = "The failed jobs are running again." if action.failed else f"{subject} is going on."
            return _result(said, *handle.get("warnings", ()))
        case requests.Apply():
            applied = await supervisor.apply(action.run, action.job)
            return _result(_applied_text(applied), *applied.get("warnings", ()))


async def _answer(supervisor: Supervisor, answer: requests.Answer) -> str:
    askers = supervisor.questions(answer.run, answer.job)
    if not askers or askers[0].question_id != answer.question:
        raise MurError("E-ARG-006", "that question is no longer open", "your answer was not used")
    is_approval, by_person = askers[0].question_kind == "approval", supervisor.via == "cli"
    if is_approval and not by_person:
        access.require_yes(supervisor.catalog())
    if answer.text or not is_approval:
        check_text(answer.text or "", "the answer")
    await supervisor.answer(
        answer.run,
        askers[0],
        approved=answer.approved or not is_approval,
        text=answer.text,
        by="person" if by_person else "client",
    )
    verb = "Answered" if not is_approval else "Approved" if answer.approved else "Denied"
    return f"{verb}. Job {answer.job} is going on."


def _applied_text(applied: AppliedChanges) -> str:
    named, count = applied["files"][:_FILES_NAMED], applied["files_count"]
    if not count:
        return f"{applied['cwd']} has these changes already."
    rest = f" and {count - len(named):,} more" * (count > len(named))
    return f"Applied to {applied['cwd']}: {', '.join(named)}{rest}"


def _result(said: str, *warnings: str) -> Json:
    return {"said": inert(said), "warnings": [inert(warning) for warning in warnings]}
