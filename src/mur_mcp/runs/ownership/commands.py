"""What another process can ask of a run's owner."""

from typing import Literal

from pydantic import BaseModel

from mur_mcp.config.limits import Limits
from mur_mcp.runs.request import Caller
from mur_mcp.runs.store import JobRecord

Answerer = Literal["person", "client", "caller"]


class Command(BaseModel, frozen=True, defer_build=True):
    """It is obeyed with the authority of its `caller`."""

    verb: Literal["cancel", "answer", "requeue", "extend", "type"]
    caller: Caller
    job: int | None = None
    # An answer's words, a line to type, or the message for requeued jobs.
    text: str | None = None
    question_id: str = ""
    approved: bool = True
    limits: Limits = Limits()
    by: Answerer = "person"
    failed: bool = False


def answering(caller: Caller, asker: JobRecord, approved: bool, text: str | None, by: Answerer) -> Command:
    """It answers the question that `asker` had when it was read, and no later one."""
    about = {"job": asker.job, "question_id": asker.question_id}
    return Command.model_validate(
        {"verb": "answer", "caller": caller, "approved": approved, "text": text, "by": by} | about
    )
