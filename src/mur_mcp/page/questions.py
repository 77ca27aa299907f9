"""A question as a person must read it before answering, and the grants that approvals have left."""

import json
import shlex
from collections.abc import Iterator
from difflib import SequenceMatcher

from mur_mcp.errors import MurError
from mur_mcp.job.seam import Question
from mur_mcp.page import shapes, views
from mur_mcp.page.logs import marked
from mur_mcp.records.text import visible
from mur_mcp.runs import grants
from mur_mcp.runs.planning.planner import require_yes
from mur_mcp.runs.request import check_text
from mur_mcp.runs.store import JobRecord
from mur_mcp.runs.supervisor import Supervisor

_OPENS = {
    "read": "Jobs can read it, and all that is in it.",
    "write": "Jobs can read, change and delete it, and all that is in it. Undo does not cover it.",
    "env": "Jobs get this variable's value from the server's environment.",
}
# What the edit tools of our agents and of the agent CLIs call the text that goes and the text that comes.
_EDITS = {"old_text": "new_text", "old_string": "new_string", "old_str": "new_str", "oldString": "newString"}
# Matching lines takes quadratic time, so a longer edit is shown as all of the old and all of the new.
_MOST_MATCHED_LINES = 2000


async def show_question(supervisor: Supervisor, run: str, job: int, question: str) -> shapes.QuestionDetails:
    _, asked = _still_open(supervisor, run, job, question)
    wanted = asked.grants.model_dump() if asked.grants else {}
    return {
        "text": [] if asked.tool else marked(asked.text),
        "tool": asked.tool and visible(asked.tool),
        "parts": list(_parts("", asked.arguments)),
        "project": visible(str(asked.project or "")),
        "grants": [_grant(kind, value) for kind, values in wanted.items() for value in values],
    }


async def answer(
    supervisor: Supervisor, run: str, job: int, question: str, approved: bool, text: str | None = None
) -> shapes.ActionResult:
    """Approves, denies or answers the question that was on show."""
    asker, asked = _still_open(supervisor, run, job, question)
    is_approval, by_person = asked.kind == "approval", supervisor.via == "cli"
    if asked.grants:
        views.require_person(supervisor, "answer a request for grants")
    if is_approval and not by_person:
        require_yes(supervisor.catalog())
    if text or not is_approval:
        check_text(text or "", "the answer")
    approved |= not is_approval
    await supervisor.answer(run, asker, approved=approved, text=text, by="person" if by_person else "client")
    verb = "Answered" if not is_approval else "Approved" if approved else "Denied"
    return views.result(f"{verb}: {asker.label}.")


async def list_grants(supervisor: Supervisor) -> shapes.GrantsAnswer:
    rows: list[shapes.RememberedRow] = [
        {
            **_grant(each.kind, each.value),
            "id": _id(each),
            "project": visible(str(each.project)),
            "at": each.at,
        }
        for each in grants.remembered(supervisor.store.home)
    ]
    return {**views.circumstances(supervisor), "grants": rows}


async def revoke(supervisor: Supervisor, grant: str) -> shapes.ActionResult:
    views.require_person(supervisor, "revoke a grant")
    home = supervisor.store.home
    if not (found := next((each for each in grants.remembered(home) if _id(each) == grant), None)):
        raise MurError("E-ARG-006", "that grant was revoked, or given anew, meanwhile", "nothing was changed")
    grants.revoke(home, found.project, found.kind, found.value)
    return views.result(f"Revoked: {found.kind} {found.value}.")


def _id(grant: grants.Remembered) -> str:
    return json.dumps([str(grant.project), grant.kind, grant.value, grant.at])


def _grant(kind: str, value: str) -> shapes.GrantRow:
    return {"kind": kind, "value": visible(value), "opens": _OPENS[kind]}


def _still_open(supervisor: Supervisor, run: str, job: int, question: str) -> tuple[JobRecord, Question]:
    for asker in supervisor.questions(run, job):
        if asker.question_id == question and asker.asking:
            return asker, asker.asking
    raise MurError("E-ARG-006", "that question is no longer open", "your answer was not used")


def _parts(name: str, value: object) -> Iterator[shapes.QuestionPart]:
    """Every value of a call's arguments, however deep it lies, as the text that it is."""
    if isinstance(value, dict) and (value or not name):
        rest, edits = dict(value), []
        for old, new in _EDITS.items():
            if isinstance(rest.get(old), str) and isinstance(rest.get(new), str):
                edits.append((f"{old} → {new}", _edit(rest.pop(old), rest.pop(new))))
        for key, each in rest.items():
            yield from _parts(f"{name}.{key}" if name else str(key), each)
        for title, spans in edits:
            yield {"name": visible(f"{name} {title}".strip()), "spans": spans}
    elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        for index, each in enumerate(value):
            yield from _parts(f"{name}[{index}]", each)
    else:
        is_words = isinstance(value, list) and value and all(isinstance(each, str) for each in value)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield {"name": visible(name), "spans": marked(shlex.join(value) if is_words else text)}  # type: ignore[arg-type]


def _edit(old: str, new: str) -> list[shapes.LogSpan]:
    before, after = old.split("\n") if old else [], new.split("\n") if new else []
    steps = [("replace", 0, len(before), 0, len(after))]
    if len(before) + len(after) <= _MOST_MATCHED_LINES:
        steps = list(SequenceMatcher(None, before, after).get_opcodes())
    spans = []
    for step, start, end, new_start, new_end in steps:
        sides = [("-", "removed", before[start:end]), ("+", "added", after[new_start:new_end])]
        for sign, look, lines in [(" ", "", before[start:end])] if step == "equal" else sides:
            spans += marked("".join(f"{sign}{line}\n" for line in lines), look)
    return spans
