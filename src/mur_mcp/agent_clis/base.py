"""What it takes to start an agent CLI: its launch, its state folder, and the tools that it may use."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.agent_clis.keys import Keys
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capabilities import SHELLS
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError
from mur_mcp.files import real, replacing, write_whole

# The user's files, by where the CLI looks for each in its state folder.
Files = Mapping[str, Path]

_MOST_READ_BYTES = 16 << 20
# The tools of a capsule whose policy decides each kind of ACP call. Any other kind is a tool of that name.
_GOVERNING: dict[str, tuple[str, ...]] = {"execute": SHELLS, "read": ("read_file",), "search": ("read_file",)}
_GOVERNING |= dict.fromkeys(("edit", "delete", "move"), ("write_file", "edit_file"))


class StateFolder:
    """Where a CLI keeps its state. The job can write anywhere beneath `granted`, so no link is followed."""

    def __init__(self, granted: Path, name: str) -> None:
        self._granted, self.path = granted, granted / name
        self._written: set[str] = set()

    def write(self, name: str, content: bytes, *, lasting: bool = False) -> None:
        self._written |= set() if lasting else {name}
        with self._parent(name) as folder:
            write_whole(Path(name).name, content, dir_fd=folder)

    def link(self, name: str, target: Path) -> None:
        # A folder of that name is the CLI's own, from before the user had one.
        with (
            suppress(IsADirectoryError),
            self._parent(name) as folder,
            replacing(Path(name).name, dir_fd=folder) as draft,
        ):
            os.symlink(target, draft, dir_fd=folder)

    def read(self, name: str, offset: int = 0) -> bytes:
        """Nothing, unless it is a regular file."""
        with suppress(OSError), self._parent(name) as folder:
            descriptor = os.open(Path(name).name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                if stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
                    return os.pread(descriptor, min(about.st_size - offset, _MOST_READ_BYTES), offset)
            finally:
                os.close(descriptor)
        return b""

    def furnish(self, shared: Files, files: Mapping[str, Path | bytes]) -> None:
        """Links to what is `shared`, and writes `files`."""
        try:
            with self._parent("any"):
                for name, path in shared.items():
                    self.link(name, real(path))
                for name, source in files.items():
                    self.write(name, source if isinstance(source, bytes) else source.read_bytes())
        except (NotADirectoryError, IsADirectoryError, PermissionError) as error:
            what = f"{self.path} cannot be furnished: {error.strerror}: {error.filename}"
            raise MurError("E-RUN-007", what, "correct that file, or start a new job") from None

    def clear(self) -> None:
        """Removes what we wrote. It may hold an access token, so it stays only while the CLI runs."""
        for name in self._written:
            with suppress(OSError), self._parent(name) as folder:
                os.unlink(Path(name).name, dir_fd=folder)
        self._written.clear()

    @contextmanager
    def _parent(self, name: str) -> Iterator[int]:
        folder = os.open(self._granted, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for part in (self.path / name).parent.relative_to(self._granted).parts:
                with suppress(FileExistsError):
                    os.mkdir(part, 0o700, dir_fd=folder)
                inner = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            yield folder
        finally:
            os.close(folder)


@dataclass(frozen=True)
class CliLaunch:
    """One start of a CLI."""

    model: CliModel
    state: StateFolder
    system: str
    prompt: str
    # The session to continue.
    resume: str | None
    max_turns: int | None
    budget_usd: float | None
    # Whether the kernel confines the job.
    confined: bool
    # The ACP kinds of tool call (`execute`, `edit`, ...) that the capsule does not simply allow.
    restricted: frozenset[str]

    @property
    def first_words(self) -> str:
        """For a CLI that has no place for a system prompt."""
        return "\n\n".join(filter(None, (None if self.resume else self.system, self.prompt)))


@dataclass(frozen=True)
class Setup:
    """How a CLI is told of its launch."""

    env: Mapping[str, str] = field(default_factory=dict)
    # They follow `inference.args`.
    args: Sequence[str] = ()
    # For its state folder: a file of the user's to copy, or the content.
    files: Mapping[str, Path | bytes] = field(default_factory=dict)
    # The ACP session mode to choose, if the agent has it.
    mode: str | None = None
    # Under `transport: process` the task goes by stdin, where it cannot read as an option.
    stdin: str = ""


class AgentCli:
    """A program that runs its own loop. It keeps its state in a folder of the job's, made from the user's.

    As it stands, this is any ACP agent that we do not know: it has only what its capsule grants.
    """

    # What to do when it is not logged in.
    sign_in = (
        "give it its key by capabilities.secrets or capabilities.env.allow, "
        "or list its login's folder in capabilities.filesystem.read"
    )

    def shared(self) -> Files:
        """What it may read where it lies, such as skills."""
        return {}

    async def setup(self, launch: CliLaunch, keys: Keys) -> Setup:
        return Setup()


def governing_tool(capsule: Capsule, kind: str) -> str | None:
    """The tool with the strictest policy for a call of that kind. None: the capsule has no such tool."""
    granted = (
        [tool for tool in _GOVERNING[kind] if tool in capsule.granted_tools] if kind in _GOVERNING else [kind]
    )
    return max(granted, key=lambda tool: ("allow", "ask", "deny").index(capsule.policy(tool)), default=None)


def restricted_kinds(capsule: Capsule) -> frozenset[str]:
    tools = {kind: governing_tool(capsule, kind) for kind in (*_GOVERNING, "fetch", "other")}
    return frozenset(kind for kind, tool in tools.items() if not tool or capsule.policy(tool) != "allow")


def found(folder: Path, patterns: str, beneath: str = "") -> dict[str, Path]:
    """What the space-separated glob patterns match in a folder of the user's."""
    paths = (path for pattern in patterns.split() for path in folder.glob(pattern) if path.exists())
    return {str(beneath / path.relative_to(folder)): path for path in paths}
