"""What the page may ask. static/shapes.d.ts describes the answers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mur_mcp.errors import MurError, quoted

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Words = Annotated[str, Field(max_length=500)]

MOST_COMPARED = 8


class _Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class _OfRun(_Request):
    run: str
    job: int | None = None


class _OfJob(_Request):
    run: str
    job: int


class ListRuns(_Request):
    """The runs that have not ended, and a page of the others."""

    op: Literal["runs"]
    before: Count | None = None
    find: Words = ""


class ShowRun(_Request):
    """A run, with a page of its jobs."""

    op: Literal["run"]
    run: str
    state: Words = ""
    find: Words = ""
    page: Annotated[int, Field(ge=0, le=10**6)] = 0


class ShowJob(_OfJob):
    """A job, with its attempts."""

    op: Literal["job"]


class ShowChannel(_Request):
    """The `last` lines of a fleet's channel."""

    op: Literal["channel"]
    run: str
    last: Count = 100


class ShowTurns(_OfJob):
    """An agent's steps from `start` on, or its last ones."""

    op: Literal["turns"]
    start: Count | None = None
    unless: Words = ""


class Compare(_Request):
    """What isolated jobs changed."""

    op: Literal["compare"]
    run: str
    jobs: Annotated[list[Count], Field(max_length=MOST_COMPARED)] = Field(default_factory=list)


class OfLog(_OfRun):
    """Names a log. A fleet's diff has no job."""

    what: Literal["output", "trace", "diff"]
    attempt: Count | None = None


class ReadLog(OfLog):
    """The lines from `start`, or up to `end`, or `around` an offset, or else the last ones."""

    op: Literal["log"]
    start: Count | None = None
    end: Count | None = None
    around: Count | None = None
    # The `stamp` of the last answer: an unchanged file is not sent again.
    unless: Words = ""


class SearchLog(OfLog):
    """The lines that show `find`, in either case."""

    op: Literal["search"]
    find: Annotated[Words, Field(min_length=1)]


class ListChanges(OfLog):
    """The files of a diff."""

    op: Literal["changes"]


class Answer(_OfJob):
    """Approves, denies or answers the question that was on show."""

    op: Literal["answer"]
    question: str
    approved: bool
    text: str | None = None


class Cancel(_OfRun):
    """Stops a run or a job."""

    op: Literal["cancel"]


class Resume(_OfRun):
    """As mur_job_resume."""

    op: Literal["resume"]
    failed: bool = False
    message: str | None = None
    deadline: Words | None = None
    cost_usd: float | None = None


class Apply(_OfRun):
    """As mur_job_apply."""

    op: Literal["apply"]


Read = ListRuns | ShowRun | ShowJob | ShowChannel | ShowTurns | Compare | ReadLog | SearchLog | ListChanges
Action = Answer | Cancel | Resume | Apply

_PARSER: TypeAdapter[Read | Action] = TypeAdapter(Annotated[Read | Action, Field(discriminator="op")])


def parse(fields: object) -> Read | Action:
    try:
        return _PARSER.validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        what = f"bad {quoted(problem['loc'][-1] if problem['loc'] else 'op')}: {problem['msg'][:200]}"
        raise MurError("E-ARG-001", what, "correct the address, or reload the page") from None
