"""Where a job works, and the one owner of its files from before it starts until after it ends."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError, warning
from mur_mcp.event_loop import in_own_thread
from mur_mcp.files import holds_home
from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox.host import Host
from mur_mcp.sandbox.policy import Bind, Closed, GitGuard, Mount, Overlay, ReadOnly, Writable
from mur_mcp.workspace import isolated
from mur_mcp.workspace.base import Wanted
from mur_mcp.workspace.changes import Changes, Record, load_record
from mur_mcp.workspace.git import Repository, project_of
from mur_mcp.workspace.in_place import Span
from mur_mcp.workspace.store import explained

_QUICKLY_MEASURED_FILES = 2000


@dataclass(frozen=True)
class Scratch:
    """In an empty folder of the job's own."""

    # Takes the writes to /tmp of all the jobs that name it. Absent: the job has a layer of its own.
    tmp: Path | None = None
    cwd: None = None


@dataclass(frozen=True)
class InPlace:
    """In the caller's own folder."""

    cwd: Path
    tmp: Path | None = None
    # Outside `cwd`, and needed for a commit there.
    git_folders: tuple[Path, ...] = ()
    # Jobs of one group that overlap share a change set. Absent: the job has its own, as a service must.
    group: str | None = None
    # The folder of the fleet or the job that it is part of, whose change set it joins.
    part_of: Path | None = None


@dataclass(frozen=True)
class Isolated:
    """In a copy of the project around `cwd`. With a branch, its changes are exported there too."""

    cwd: Path
    # Jobs with the same key and project start from the same snapshot.
    key: str
    branch: str | None = None
    # The folders of the jobs whose changes it starts from.
    follows: tuple[Path, ...] = ()
    tmp: Path | None = None
    # When the call was made, by `time.time_ns`. Later edits that get into the snapshot are named.
    called_ns: int = 0
    # What is closed to any job of the run. It stays off the branch, where each could read it.
    deny: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shared:
    """In the copy or the scratch folder of a fleet or a job, which has the folder `owner` and records it."""

    cwd: Path
    owner: Path
    tmp: Path | None = None


Place = Scratch | InPlace | Isolated | Shared
# Takes the folder and the number of a record, and its project, before there is anything to lose.
OnRecord = Callable[[Path, int, Path], Awaitable[None]]


def place_within(place: Place, folder: Path, cwd: Path | None = None, tmp: Path | None = None) -> Place:
    """For the members of a fleet that works at `place`, or that a job there has launched."""
    cwd, tmp = cwd or place.cwd or JobFolder(folder).work, tmp or place.tmp
    if isinstance(place, InPlace):
        return replace(place, cwd=cwd, tmp=tmp, part_of=place.part_of or folder)
    if isinstance(place, Shared):
        return replace(place, cwd=cwd, tmp=tmp)
    return Shared(cwd, folder, tmp)


@dataclass(frozen=True)
class Placement:
    """What a sandbox and a disk quota need to know of a job's files."""

    work: Path
    tmp_layer: Path
    # The folders that count towards workdir_max_bytes. The first is where the server finds the files.
    measured: tuple[Path, ...]
    # How much of them the job was given. Absent: the caller's folder, which has not been measured.
    given_bytes: int | None = 0
    mounts: tuple[Mount, ...] = ()
    git_folders: tuple[Path, ...] = ()
    # The top of the user's folder, and where the job finds its copy of that.
    project: Path | None = None
    copy: Path | None = None
    env: tuple[tuple[str, str], ...] = ()
    # For the reader of a job that failed.
    advice: str | None = None
    # Whether the caller's folder is known to be too large to measure before the job starts.
    is_large: bool = False

    @property
    def on_host(self) -> Path:
        return self.measured[0]

    def counterpart(self, path: Path) -> Path:
        """Where the job finds what the user has at `path`."""
        if (
            self.project
            and self.copy
            and path.is_relative_to(self.project)
            and not path.is_relative_to(self.copy)
        ):
            return self.copy / path.relative_to(self.project)
        return path


class WorkspaceMachine(Protocol):
    """What workspaces need of the machine that they are on."""

    @property
    def home(self) -> Home: ...

    @property
    def settings(self) -> HostSettings: ...

    @property
    def host(self) -> Host: ...


class Workspace:
    """One attempt's files. It alone prepares them, says how a sandbox shows them, records and releases them.

    It writes in the job's folder and in the project's content store, and in the user's repository only the
    branch. Each step can be cancelled, and what a dead server left open any other can save.
    """

    def __init__(
        self, machine: WorkspaceMachine, folder: Path, place: Place, warn: Callable[[str], None]
    ) -> None:
        self._machine, self._folder, self._place, self._warn = machine, folder, place, warn
        self._span: Span | None = None
        self._has_copy = False

    async def open(self, on_record: OnRecord, deny: Sequence[str] = (), read_only: bool = False) -> Placement:
        """In place, the record leaves out what `deny` closes, and a job that cannot write there has none."""
        place, folder = self._place, JobFolder(self._folder)
        tmp = place.tmp or folder.tmp_layer
        if isinstance(place, Scratch):
            return Placement(folder.work, tmp, (folder.work,))
        _require_unmoved(cwd := place.cwd)
        if isinstance(place, InPlace):
            mounts = () if read_only else await self._join(place, on_record, tuple(deny))
            large = bool(self._span and self._span.files > _QUICKLY_MEASURED_FILES)
            return Placement(
                cwd, tmp, (cwd,), None, mounts, place.git_folders, project_of(cwd), is_large=large
            )
        if isinstance(place, Isolated):
            return _in_copy(self._folder, await self._open_copy(place, on_record), cwd, tmp)
        if (record := await in_own_thread(load_record, place.owner)) and record.copy:
            return _in_copy(place.owner, record, cwd, tmp)
        return Placement(cwd, tmp, (cwd,))

    async def close(self) -> tuple[Path, Changes] | None:
        """For when the job's processes are gone, however far `open` came. Returns a record that it ended."""
        if not self._span:
            changes = await save(self._machine, self._folder) if self._has_copy else None
            return (self._folder, changes) if changes else None
        try:
            with explained("the job's changes are not recorded yet", "mend that, and run `mur-mcp gc`"):
                return await self._span.leave()
        except MurError as error:
            # The work itself is in the user's folder, so the job has not failed.
            self._warn(warning("W-GIT-001", error.what, error.remedy))
            return None
        finally:
            self._span = None

    async def _join(self, place: InPlace, on_record: OnRecord, deny: tuple[str, ...]) -> tuple[Mount, ...]:
        own = Span.of(self._machine.home, place.group, place.cwd, place.git_folders, deny)
        self._span = Span.joined_by(place.part_of) or own
        folder, record, guard = await self._span.join(self._folder, self._warn)
        await on_record(folder, record.summary.number, record.project)
        return tuple(GitGuard(Path(git_dir), private) for git_dir, (private, _) in guard.private.items())

    async def _open_copy(self, place: Isolated, on_record: OnRecord) -> Record:
        home, folder, follows = self._machine.home, self._folder, place.follows
        await save(self._machine, folder)
        with explained("the project cannot be copied", "mend that, then resume the job"):
            wanted = await _wanted(self._machine, place, folder)
            record = await in_own_thread(isolated.begin, home, place.cwd, wanted, place.branch or "", follows)
            self._has_copy = True
            await on_record(folder, record.summary.number, record.project)
            await in_own_thread(isolated.fill, home, folder, record, follows)
        return record


async def _wanted(machine: WorkspaceMachine, place: Isolated, holder: Path) -> Wanted:
    remapped = await machine.host.can_remap()
    return Wanted(place.key, holder, bool(place.branch), remapped, place.called_ns, place.deny)


async def prepare(
    machine: WorkspaceMachine, place: Place, run_folder: Path, deny: Sequence[str] = ()
) -> list[str]:
    """Takes the snapshot when the call is made, though its jobs may have to wait. Returns what to warn of."""
    if isinstance(place, InPlace):
        span = Span.of(machine.home, place.group, place.cwd, place.git_folders, tuple(deny))
        return [problem] if (problem := await span.prepare(run_folder)) else []
    if isinstance(place, Isolated):
        # Whatever goes wrong here, each job meets again and reports.
        with suppress(MurError), explained("", ""):
            await in_own_thread(
                isolated.base_for, machine.home, place.cwd, await _wanted(machine, place, run_folder)
            )
    return []


async def save(machine: WorkspaceMachine, folder: Path) -> Changes | None:
    """Saves the copy in `folder`, if there is one."""
    remedy = f"they are kept in {JobFolder(folder).work}; mend that, and `mur-mcp gc` saves them"
    with explained("the job's changes could not be saved", remedy):
        most_bytes = machine.settings.spare_copies_max_bytes
        record = await in_own_thread(isolated.save, machine.home, folder, most_bytes)
    return record.summary if record else None


async def require_isolable(cwd: Path, branch: bool) -> None:
    await in_own_thread(Repository.around if branch else Repository.for_copy, cwd)


def _require_unmoved(cwd: Path) -> None:
    """It was checked at dispatch; since then, another job may have removed it or swapped in a link."""
    if not cwd.is_dir():
        raise MurError("E-ARG-004", f"cwd {cwd} does not exist on {os.uname().nodename}")
    if os.path.realpath(cwd) != str(cwd):
        raise MurError("E-ARG-004", f"cwd {cwd} now leads elsewhere, through a symbolic link")


def _in_copy(owner: Path, record: Record, cwd: Path, tmp: Path) -> Placement:
    assert record.copy
    base, project, root = record.copy.base, record.project, JobFolder(owner).work
    seen_at = project if base.remapped else root
    placement = Placement(cwd, tmp, (root, owner / "layers"), base.size, project=project, copy=seen_at)
    placement = replace(placement, work=placement.counterpart(cwd))
    shared = {path: source for path, source in base.shared.items() if _is_real_folder(source)}
    mounts: list[Mount] = [ReadOnly(seen_at)] if placement.work != seen_at else []
    if _is_real_folder(root / ".git"):
        mounts.append(Writable(seen_at / ".git"))
    if base.remapped:
        overlays = [
            Overlay(project / path, source, isolated.layer_of(owner, project, path))
            for path, source in shared.items()
            # A job before this one may have removed the folder, and made its own.
            if _is_real_folder(root / path) and not any((root / path).iterdir())
        ]
        return replace(placement, mounts=(Bind(project, root), *overlays, *mounts))
    # Closing a repository that is the home folder would close the toolchains too.
    closed = record.cwd if holds_home(project) else project
    search = [str(placement.counterpart(Path(folder))) if folder else "" for folder in os.get_exec_path()]
    return replace(
        placement,
        mounts=(Closed(closed), *map(ReadOnly, shared.values()), *mounts),
        env=(("PATH", os.pathsep.join(search)),) if search != os.get_exec_path() else (),
        advice=f"This job's copy had another path. {closed} is closed to it, so whatever points there fails, "
        "such as an editable install outside the project. Large ignored folders are read-only or empty.",
    )


def _is_real_folder(path: Path) -> bool:
    """A job may have put a link in its place."""
    return path.is_dir() and os.path.realpath(path) == str(path)
