"""Every error and warning code, with its meaning and remedy."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NamedTuple


class Code(NamedTuple):
    """What a code means, and its usual remedy."""

    meaning: str
    remedy: str


CODES = {
    "E-MAN-001": Code("A required field is missing", "add it"),
    "E-MAN-002": Code("A file is unreadable, too large or not valid YAML", "correct the file"),
    "E-MAN-003": Code("A field has a bad type or value", "correct the value"),
    "E-MAN-004": Code("A restriction is declared that mur-mcp cannot apply", "remove the key"),
    "E-CAP-001": Code(
        "A network entry is malformed", 'write a host, *.suffix or an address, with or without :port, or "*"'
    ),
    "E-CAP-002": Code("A filesystem scope is malformed", "write a relative path without '..'"),
    "E-CAP-003": Code(
        "The containment, back end or private ports that were asked for cannot be had",
        "run `mur-mcp doctor`, or ask for less",
    ),
    "E-CAP-004": Code(
        "A job made a plain file or folder in the home folder", "pass the write grant that the error names"
    ),
    "E-ARG-001": Code("An argument is bad or unknown", "correct it and call again"),
    "E-ARG-002": Code("No run, job, capsule or fleet has that name", "pick one that exists"),
    "E-ARG-003": Code("The run_id is taken", "choose another run_id, or leave it out"),
    "E-ARG-004": Code("The cwd is unusable", "pass the absolute path of an existing project folder"),
    "E-ARG-005": Code("The request is too large", "split it into smaller ones"),
    "E-ARG-006": Code("The run is not in a state that allows this", "check it with mur_job_status"),
    "E-STO-001": Code("The store was written by a newer mur-mcp", "upgrade mur-mcp"),
    "E-STO-002": Code("The store is locked", "close the program that holds it, then try again"),
    "E-STO-003": Code("The store is damaged", "stop the servers and move the file aside; logs are kept"),
    "E-STO-004": Code("The disk is full or cannot be written", "free some space, or run `mur-mcp gc`"),
    "E-ART-001": Code("An artifact cannot be installed or loaded", "rebuild it, and install it again"),
    "E-LLM-001": Code("A model's key is unavailable", "set it in the server's environment or models.yaml"),
    "E-LLM-002": Code("The model did not answer", "check the endpoint, then resume the job"),
    "E-LLM-003": Code("The conversation does not fit the model's context", "use a larger context"),
    "E-GIT-001": Code("A copy of the project cannot be made or saved", "pass a cwd inside a git repository"),
    "E-GIT-002": Code("Changes conflict", "merge them by hand from the job's diff"),
    "E-NET-001": Code("A server cannot listen or be reached", "check the address and that it is running"),
    "E-RAY-001": Code("The Ray cluster cannot run the job", "check `ray status`, then resume the job"),
    "E-RUN-001": Code("A component crashed, did not compile or hit a limit", "check the component"),
    "E-RUN-002": Code("A component needs an import that is not served", "rebuild it without that import"),
    "E-RUN-004": Code("A script capsule has no component", "put one .wasm beside murmur.yaml"),
    "E-RUN-005": Code("An agent has no model", "set default_model in config.yaml"),
    "E-RUN-006": Code("A driver or program is absent", "install it, or put it on the server's PATH"),
    "E-RUN-007": Code("The agent loop failed", "read the trace, then resume the job"),
    "E-RUN-008": Code("An artifact is not installed", "install it; `mur-mcp install --help` says how"),
    "E-RUN-009": Code("A prompt file is unreadable", "correct its path"),
    "E-RUN-012": Code("No cgroup can bound the job's processes", "run `mur-mcp doctor` for the fix"),
    "E-RUN-013": Code("The job's folders grew too large", "raise capabilities.resources.workdir_max_bytes"),
    "E-RUN-014": Code("A process could not be started or was lost", "resume the job"),
    "E-RUN-099": Code("A fault in mur-mcp ended the job", "report it with $MUR_HOME/mcp/server.log"),
    "W-SEC-001": Code("The kernel does not confine the job, or only in part", "run `mur-mcp doctor`"),
    "W-SEC-003": Code(
        "A host list cannot be enforced, so processes get no network", 'run `mur-mcp doctor`, or use ["*"]'
    ),
    "W-SEC-004": Code("A secret is written in a manifest", "use ${NAME} and set that variable"),
    "W-SEC-006": Code("A hook's limit has no effect", "remove it; only deadline_seconds applies to a hook"),
    "W-SEC-010": Code("The job runs under rlimits alone", "run `mur-mcp doctor`"),
    "W-SEC-019": Code("A key is unknown", "correct or remove it"),
    "W-SEC-021": Code("The disk throughput limit is not applied", "run `mur-mcp doctor`"),
    "W-MAN-001": Code("A known key is not implemented", "remove it"),
    "W-GIT-001": Code("A record, a copy or a branch lacks something", "see docs/changes.md"),
    "W-RUN-001": Code(
        "A job changed a file that later runs unconfined", "review it before you use the folder"
    ),
    "W-RUN-002": Code("The cwd holds $MUR_HOME, which is closed to jobs", "pass a folder beside it"),
}


_STORAGE_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), CODES["E-STO-004"].remedy),
    errno.EROFS: "mount that disk writable, or set MUR_HOME to a folder on another",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "correct its owner or mode"),
}
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


class MurError(Exception):
    """Reads `error[CODE]: file: what is wrong — what to do`."""

    def __init__(self, code: str, what: str, remedy: str | None = None, file: str | None = None) -> None:
        super().__init__(code, what, remedy, file)
        self.code, self.what, self.file = code, what, file
        self.remedy = remedy or CODES[code].remedy

    def __str__(self) -> str:
        return _line("error", self.code, self.what, self.remedy, self.file)


class Refusal(MurError):
    """Policy says no. The contract fixes how these start, so they carry no code."""

    prefix = "not authorized"

    def __init__(self, what: str, remedy: str) -> None:
        Exception.__init__(self, what, remedy)
        self.code, self.what, self.remedy, self.file = "", what, remedy, None

    def __str__(self) -> str:
        return f"{self.prefix}: {self.what} — {self.remedy}"


class CannotStart(Refusal):
    """A member lacks something that its fleet needs."""

    prefix = "cannot start"


def storage_error(error: Exception, place: object = None) -> MurError:
    """A failed write, with the remedy for its cause."""
    place = place or getattr(error, "filename", None) or "a file"
    what = f"{place} cannot be written: {getattr(error, 'strerror', None) or error}"
    return MurError(
        "E-STO-004", what, _STORAGE_REMEDIES.get(getattr(error, "errno", None), "check that path")
    )


def unwrapped(error: BaseException) -> BaseException:
    """The first error in a task group's, however deep."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def first_error() -> Iterator[None]:
    """Raises what a task group has wrapped."""
    try:
        yield
    except ExceptionGroup as group:
        error = unwrapped(group)
        raise error from error.__cause__


def warning(code: str, what: str, remedy: str | None = None, file: str | None = None) -> str:
    return _line("warning", code, what, remedy or CODES[code].remedy, file)


def _line(level: str, code: str, what: str, remedy: str, file: str | None) -> str:
    return f"{level}[{code}]: {f'{file}: ' if file else ''}{what} — {remedy}"


def quoted(text: object, limit: int = 80) -> str:
    """Somebody else's value, made short and inert enough to stand in a message."""
    shown = repr(text)
    return shown if len(shown) <= limit else f"{shown[:limit]}…"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A remedy naming the closest of `choices`, or some of them when none is close."""
    known = sorted(choices)
    if close := get_close_matches(word[:200], known, n=1, cutoff=0.5):
        return f"did you mean '{close[0]}'?"
    if not known:
        return "there are none yet"
    return f"choose from: {', '.join(known[:12])}{', …' if len(known) > 12 else ''}"
