"""What another process can ask of a run's owner."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from mur_mcp.config.limits import Limits


class Command(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    verb: Literal["cancel", "answer", "requeue"]
    job: int | None = None
    # An answer's words, or the message for requeued jobs.
    text: str | None = None
    question_id: str = ""
    approved: bool = True
    limits: Limits = Field(default_factory=Limits)
