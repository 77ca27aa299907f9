"""The page's answers: the tools' own views, and what only a page needs. Times are the server's, in seconds.

The page's scripts are type-checked against these (see tests/page/declarations.py).
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import Field

from mur_mcp.runs.replies.types import JobStatus, RunSummary

Count = Annotated[int, Field(ge=0, lt=2**53)]
Words = Annotated[str, Field(max_length=500)]


class JobName(TypedDict):
    job: int
    name: str | None


class JobOfRun(JobName):
    run_id: str


class QuestionRow(JobOfRun):
    id: str
    kind: str


class Paging(TypedDict):
    page: int
    pages: int
    # The items on this page, counted from 1.
    first: int
    last: int
    total: int


class ChangeRow(TypedDict):
    """A change set. A fleet's has no job."""

    id: int
    run_id: str
    job: int | None
    name: str | None
    attempt: int
    summary: str
    project: str
    in_place: bool
    # Empty if there is nothing to apply or undo.
    state: str
    at: float
    diffstat: str
    paths: list[str]
    count: int
    notes: list[str]
    may_discard: bool


class RunRow(RunSummary):
    title: str
    # Its state, or "dead" when its server is.
    shown_as: str
    started_at: float
    # How long any of its jobs was at work.
    seconds: float
    isolation: str
    pid: int
    questions: list[QuestionRow]


class RunDetails(RunRow):
    activity: str | None
    result: str | None
    warnings: list[str]
    cost_cap: float | None
    ends_at: float | None
    branch: str | None
    attempt: int
    version: str
    can_resume: bool
    can_rerun_failed: bool


class AttemptRow(JobStatus):
    attempt: int
    # Its state, or "dead", "ready" or "skipped".
    shown_as: str
    started_at: float | None
    ready_at: float | None
    turns: int
    ended_at: float | None


class JobRow(JobName):
    summary: str
    after: list[str]
    service: str | None
    remark: str
    attempts: list[AttemptRow]


class JobDetails(JobRow):
    task: str
    cwd: str | None
    terminal: bool
    leaders: list[JobOfRun]
    question: QuestionRow | None
    changes: list[ChangeRow]
    can_resume: bool
    is_agent: bool


class Circumstances(TypedDict):
    now: float
    # False inside a conversation, where the page has the model's authority.
    by_person: bool
    may_approve: bool
    store_problem: str | None


class RunsAnswer(Circumstances):
    runs: list[RunRow]
    older: int | None
    unapplied: int


class RunAnswer(Circumstances):
    run: RunDetails
    jobs: list[JobRow]
    paging: Paging
    services: list[JobRow]
    changes: ChangeRow | None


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


class ProjectRow(TypedDict):
    path: str
    shown: str
    unapplied: int


class ChangesAnswer(Circumstances):
    project: str
    projects: list[ProjectRow]
    sets: list[ChangeRow]
    older: int | None


class FileRow(TypedDict):
    # Names it in requests. `path` is for reading.
    key: str
    path: str
    how: str
    added: int
    removed: int
    # Equal for two jobs that changed the file alike.
    digest: str


class FilesAnswer(TypedDict):
    set: ChangeRow | None
    files: list[FileRow]
    paging: Paging
    overlapping: list[JobOfRun]


class CompareColumn(TypedDict):
    set: ChangeRow
    attempt: AttemptRow


class CompareRow(TypedDict):
    key: str
    path: str
    cells: list[FileRow | None]


class CompareAnswer(Circumstances):
    run: RunDetails
    columns: list[CompareColumn]
    choices: list[JobName]
    most: int
    files: list[CompareRow]
    paging: Paging
    shown: CompareRow | None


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
    dropped: int
    stamp: str


class AgentStep(TypedDict):
    kind: Literal["told", "turn", "call"]
    title: str
    index: NotRequired[int]
    gist: NotRequired[str]
    text: NotRequired[str]
    arguments: NotRequired[dict[str, str]]
    state: NotRequired[str | None]
    exit_code: NotRequired[int | None]


class StepsAnswer(TypedDict):
    steps: list[AgentStep]
    size: int
    stamp: str


class GrantRow(TypedDict):
    kind: str
    value: str
    opens: str


class RememberedRow(GrantRow):
    id: str
    project: str
    at: float


class GrantsAnswer(Circumstances):
    grants: list[RememberedRow]


class QuestionPart(TypedDict):
    name: str
    spans: list[LogSpan]


class QuestionDetails(TypedDict):
    """A question's `text`, or a call to `tool` with its arguments in `parts`, or a request for `grants`."""

    text: list[LogSpan]
    tool: str | None
    parts: list[QuestionPart]
    project: str
    grants: list[GrantRow]


class ActionResult(TypedDict):
    said: str
    warnings: list[str]
