"""A job's question as a form for the person, and their answer to it."""

from collections.abc import Mapping
from contextlib import suppress

from mcp.types import ClientCapabilities, ElicitRequest, ElicitRequestFormParams, ElicitResult

from mur_mcp.errors import MurError
from mur_mcp.records.text import visible
from mur_mcp.runs.ownership.owners import Answerer
from mur_mcp.runs.store import JobRecord
from mur_mcp.runs.supervisor import Supervisor

_SHOWN_CHARS = 8000
_FIELDS = {
    "approval": {"approve": {"type": "boolean", "title": "Allow this call", "default": True}},
    "grants": {"approve": {"type": "boolean", "title": "Allow", "default": False}},
    "input": {"answer": {"type": "string", "title": "Answer"}},
}


class Forms:
    """Puts questions to the person through the client. One that they have closed is not put again."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.dismissed: set[str] = set()

    def open(self, run_id: str, client: ClientCapabilities | None, *kinds: str) -> dict[str, ElicitRequest]:
        """By the question's id. There are none for a client that cannot show a form."""
        if not shows_forms(client):
            return {}
        return {
            asker.question_id or "": ElicitRequest(params=_form(run_id, asker))
            for asker in self._supervisor.questions(run_id)
            if asker.question_kind in kinds and asker.question_id not in self.dismissed
        }

    async def deliver(self, run_id: str, responses: Mapping[str, object]) -> None:
        """A form that was closed leaves its question open."""
        for asker in self._supervisor.questions(run_id):
            if not isinstance(response := responses.get(asker.question_id or ""), ElicitResult):
                continue
            if response.action == "cancel":
                self.dismissed.add(asker.question_id or "")
                continue
            content = response.content or {}
            approved = (
                response.action == "accept" and content.get("approve", _kind(asker) != "grants") is True
            )
            # A client with nobody to ask declines by itself.
            by: Answerer = "person" if response.action == "accept" else "client"
            answer = content.get("answer", "No answer was given: the question was declined.")
            text = str(answer) if asker.question_kind == "input" else None
            # Somebody may have answered from the command line meanwhile.
            with suppress(MurError):
                await self._supervisor.answer(run_id, asker, approved=approved, text=text, by=by)


def shows_forms(client: ClientCapabilities | None) -> bool:
    shows = client and client.elicitation
    return bool(shows and (shows.form is not None or shows.url is None))


def consent_form(question: str) -> ElicitRequest:
    schema = {"type": "object", "properties": _FIELDS["grants"]}
    message = visible(question)[:_SHOWN_CHARS]
    return ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=schema))


def consents(response: object) -> bool:
    accepted = isinstance(response, ElicitResult) and response.action == "accept" and response.content
    return bool(accepted and accepted.get("approve") is True)


def _kind(asker: JobRecord) -> str:
    return "grants" if asker.asking and asker.asking.grants else asker.question_kind or "input"


def _form(run_id: str, asker: JobRecord) -> ElicitRequestFormParams:
    question = visible(asker.question or "")
    if len(question) > _SHOWN_CHARS:
        rest = f"{len(question) - _SHOWN_CHARS} more characters; `mur-mcp approve {run_id}` shows them all"
        question = f"{question[:_SHOWN_CHARS]}… [{rest}]"
    schema = {"type": "object", "properties": _FIELDS[_kind(asker)]}
    return ElicitRequestFormParams(
        message=f"Run {run_id}, job {asker.job}: {question}", requested_schema=schema
    )
