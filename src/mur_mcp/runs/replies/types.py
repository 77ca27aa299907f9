"""The fields of each reply."""

from typing import Literal, NotRequired, Required, TypedDict

from mur_mcp.runs.store.records import Facts

Show = Literal["all", "problems", "details"]


class Handle(TypedDict):
    """The reply to a dispatch or a resume."""

    run_id: str
    status: str
    follow: str
    jobs: NotRequired[int]
    fleet: NotRequired[str]
    note: NotRequired[str]
    # What a terminal showed for the line that was typed.
    answer: NotRequired[str]
    warnings: NotRequired[list[str]]


class ChangeFacts(TypedDict, total=False):
    """What is said of a change set."""

    branch: str
    diffstat: str
    # unapplied, applied, undone, partly applied, half done or discarded.
    changes: str
    # The first few paths, deletions first, and how many there are if not all are listed.
    changed: list[str]
    changed_count: int
    # What is not kept, and which refs moved.
    change_notes: list[str]
    # The set holds whatever changed in the user's folder meanwhile, and these jobs worked there too.
    in_place: bool
    overlapped: list[str]


class JobStatus(Facts, ChangeFacts, total=False):
    """One job in a status."""

    job: Required[int]
    name: str
    agent: Required[str]
    state: Required[str]
    description: str
    # With show=problems: the other jobs that ended alike, and how many there are if not all are listed.
    alike: list[int]
    alike_count: int
    # Otherwise: the earlier job on this page that ended as this one did.
    same_as: int
    after: list[str]
    ready: bool
    # Until its deadline.
    seconds_left: int
    attempts: int
    seconds: float
    output: Required[str]
    output_bytes: Required[int]
    output_omitted_bytes: int
    # After a wait: the connection was given the output up to this byte, so that is left out.
    output_given_bytes: int
    exit_code: int
    stop_reason: str
    settlement: str
    resource_limit: str
    advice: str
    error: str
    question: str
    answer_with: str
    folder: str
    # The earlier job on this page whose change set it shares.
    shares_changes_with: int
    cost_usd: float


class RunSummary(TypedDict):
    """A run without its jobs."""

    run_id: str
    state: str
    liveness: str
    counts: dict[str, int]
    started: str
    # Nothing is left in it but services that are ready.
    ready: NotRequired[bool]
    cost_usd: NotRequired[float]
    stop_reason: NotRequired[str]
    settlement: NotRequired[str]
    fleet: NotRequired[str]
    round: NotRequired[int]
    # In the list of runs: what ran, and where.
    description: NotRequired[str]
    cwd: NotRequired[str]


class Status(RunSummary, ChangeFacts, total=False):
    """A run, with as many of its jobs as fit."""

    jobs: Required[list[JobStatus]]
    # Until a fleet's deadline, and under a spending cap.
    seconds_left: int
    usd_left: float
    # After a wait: the jobs of which the connection has been told all that there is.
    unchanged: list[int]
    jobs_left: int
    next_cursor: str
    activity: str
    result: str
    # The job number of a fleet's latest check.
    check: int
    flaky_jobs: list[int]
    hint: str
    warnings: list[str]


class RecentRuns(TypedDict):
    """The latest runs, newest first."""

    runs: list[RunSummary]
    next_cursor: NotRequired[str]


class LogFacts(TypedDict, total=False):
    """What any reply that shows a log must also say."""

    run_id: str
    job: int
    attempt: int
    file: str
    # Where a binary file lies on the host.
    path: str
    state: str
    stop_reason: str
    settlement: str
    dropped_bytes: int
    note: str


class LogPage(LogFacts, total=False):
    """A part of a log or of a file."""

    text: Required[str]
    total_bytes: Required[int]
    next_offset: int
    omitted_bytes: int


class AppliedChanges(TypedDict):
    """What an apply or an undo did to the user's folder."""

    run_id: str
    job: NotRequired[int]
    cwd: str
    # The files that were written or removed, and how many there are if not all are listed.
    files: list[str]
    files_count: int
    already_applied: int
    warnings: NotRequired[list[str]]


class CatalogEntry(TypedDict, total=False):
    """A capsule or a fleet."""

    name: Required[str]
    kind: Required[str]
    description: str
    file: str
    tools: list[str]
    limits: dict[str, str]
    resources: dict[str, int]
    network: str
    model: str
    members: list[str]
    router: str
    goal: str
    done_when: str
    cannot_start: str
    warnings: list[str]


class CatalogListing(TypedDict):
    """What a caller may start."""

    capsules: list[CatalogEntry]
    fleets: list[CatalogEntry]
    warnings: NotRequired[list[str]]
    left_out: NotRequired[int]
    next_cursor: NotRequired[str]
