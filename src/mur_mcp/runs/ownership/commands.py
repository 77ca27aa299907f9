"""What another process can ask of a run's owner."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mur_mcp.config.limits import Limits
from mur_mcp.runs.request import Caller

Answerer = Literal["person", "client", "caller"]


class Command(BaseModel):
    """A server of the store's version 1 sends and obeys only the first three verbs and six fields."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    verb: Literal["cancel", "answer", "requeue", "extend", "type"]
    job: int | None = None
    # An answer's words, a line to type, or the message for requeued jobs.
    text: str | None = None
    question_id: str = ""
    approved: bool = True
    limits: Limits = Field(default_factory=Limits)
    by: Answerer = "person"
    failed: bool = False
    # A sender that does not say who it is has a model's authority.
    caller: Caller = Field(default_factory=Caller)
