"""The page's answers: the tools' own views, and what only a page needs. Times are the server's, in seconds.

The page's scripts are type-checked against these (see tests/page/declarations.py).
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import Field

from mur_mcp.runs.replies.types import JobStatus, RunSummary

Count = Annotated[int, Field(ge=0, lt=2**53)]
Words = Annotated[str, Field(max_length=500)]


class OpenQuestion(TypedDict):
    id: str
    job: int
    name: str | None
    kind: str
    text: str


class RunRow(RunSummary):
    title: str
    # Its state, or "dead" when its server is.
    shown_as: str
    started_at: float
    ended_at: float | None
    isolation: str
    pid: int
    questions: list[OpenQuestion]


class RunDetails(RunRow):
    activity: str | None
    result: str | None
    warnings: list[str]
    cost_cap: float | None
    ends_at: float | None
    branch: str | None
    diffstat: str | None
    has_diff: bool


class AttemptRow(JobStatus):
    attempt: int
    # Its state, or "dead", "ready" or "skipped".
    shown_as: str
    started_at: float | None
    ready_at: float | None
    ended_at: float | None


class JobRow(TypedDict):
    job: int
    name: str | None
    summary: str
    after: list[str]
    service: str | None
    remark: str
    attempts: list[AttemptRow]


class JobName(TypedDict):
    job: int
    name: str | None


class JobDetails(JobRow):
    task: str
    cwd: str | None
    terminal: bool
    turns: int
    leaders: list[JobName]
    question: OpenQuestion | None
    has_diff: bool
    is_agent: bool


class Circumstances(TypedDict):
    now: float
    may_approve: bool
    store_problem: str | None


class RunsAnswer(Circumstances):
    runs: list[RunRow]
    older: int | None


class RunAnswer(Circumstances):
    run: RunDetails
    jobs: list[JobRow]
    page: int
    pages: int
    first: int
    total: int


class JobAnswer(Circumstances):
    run: RunDetails
    job: JobDetails


class ChannelLine(TypedDict):
    at: float
    kind: str
    sender: str
    text: str


class ChannelAnswer(TypedDict):
    events: list[ChannelLine]
    more: bool


class FilePatch(TypedDict):
    path: str
    start: int
    end: int
    added: int
    removed: int
    # Equal for two jobs that changed the file alike.
    digest: str


class ChangesAnswer(TypedDict):
    files: list[FilePatch]
    more: bool


class CompareAnswer(Circumstances):
    run: RunDetails
    jobs: list[JobRow]
    choices: list[JobName]
    most: int
    changes: list[ChangesAnswer]


class LogSpan(TypedDict):
    text: str
    colour: NotRequired[str]
    ground: NotRequired[str]
    effects: NotRequired[str]


class LogLine(TypedDict):
    offset: int
    number: int
    spans: list[LogSpan]


class LogWindow(TypedDict):
    lines: list[LogLine]
    start: int
    end: int
    size: int
    dropped: int
    stamp: str


class Unchanged(TypedDict):
    """The file still has the stamp that was given as `unless`."""

    unchanged: Literal[True]


class SearchAnswer(TypedDict):
    offsets: list[int]
    total: int


class AgentStep(TypedDict):
    kind: Literal["told", "turn", "call"]
    title: str
    index: NotRequired[int]
    gist: NotRequired[str]
    text: NotRequired[str]
    arguments: NotRequired[dict[str, str]]
    state: NotRequired[str | None]


class StepsAnswer(TypedDict):
    steps: list[AgentStep]
    size: int
    stamp: str


class ActionResult(TypedDict):
    said: str
    warnings: list[str]
