"""A job's question as a form for the person, and their answer to it."""

from collections.abc import Mapping
from contextlib import suppress

from mcp.types import ClientCapabilities, ElicitRequest, ElicitRequestFormParams, ElicitResult

from mur_mcp.errors import MurError
from mur_mcp.records.text import inert
from mur_mcp.runs.ownership.commands import Answerer
from mur_mcp.runs.store import JobRecord
from mur_mcp.runs.supervisor import Supervisor

_SHOWN_CHARS = 8000
_FIELDS = {
    "approval": {"approve": {"type": "boolean", "title": "Allow this call", "default": True}},
    "input": {"answer": {"type": "string", "title": "Answer"}},
}


def can_show_forms(capabilities: ClientCapabilities | None) -> bool:
    elicitation = capabilities.elicitation if capabilities else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def form(run_id: str, asker: JobRecord) -> ElicitRequestFormParams:
    question = inert(asker.question or "")
    if len(question) > _SHOWN_CHARS:
        rest = f"{len(question) - _SHOWN_CHARS} more characters; `mur-mcp approve {run_id}` shows them all"
        question = f"{question[:_SHOWN_CHARS]}… [{rest}]"
    schema = {"type": "object", "properties": _FIELDS[asker.question_kind or "input"]}
    return ElicitRequestFormParams(
        message=f"Run {run_id}, job {asker.job}: {question}", requested_schema=schema
    )


def requests(run_id: str, askers: list[JobRecord]) -> dict[str, ElicitRequest]:
    return {asker.question_id or "": ElicitRequest(params=form(run_id, asker)) for asker in askers}


async def deliver(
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
