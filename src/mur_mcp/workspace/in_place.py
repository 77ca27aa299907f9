"""The record of jobs that work in the user's own folder: a snapshot before them, and one after.

It says what changed while they ran, and cannot say who changed it. Git's hooks and config are guarded apart
from that, since they must be put back whether or not the project is small enough to record.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from weakref import WeakValueDictionary

import anyio

from mur_mcp.config.capabilities import DenyList
from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, warning
from mur_mcp.event_loop import in_own_thread
from mur_mcp.files import Opener, locked, write_whole
from mur_mcp.workspace.changes import (
    Changes,
    ChangeSet,
    Record,
    Watch,
    cache_around,
    described,
    diff_file,
    few,
    guard_file,
    hold,
    later_warning,
    load_kept,
    load_record,
    open_guards,
    record_numbers,
    store_kept,
    write_diff,
)
from mur_mcp.workspace.git import (
    WATCHED_REFS,
    Git,
    Guard,
    Repository,
    inodes,
    is_repository,
    moved_refs,
    project_of,
)
from mur_mcp.workspace.snapshot import (
    MOST_SMALL_BYTES,
    TOP,
    UNKEPT,
    ProjectScanner,
    Snapshot,
    Stats,
    Version,
    attributes_of,
    is_among,
    is_file,
    is_folder,
    joined,
    mode_of,
)
from mur_mcp.workspace.store import (
    Contents,
    explained,
    project_contents,
    store_folder,
)

MOST_FILES, MOST_BYTES = 200_000, 2 << 30
_MOST_FINGERPRINTED = 2000


class PastTheBound(Exception):
    """The project is too large to record."""


class _Scanner(ProjectScanner):
    """Leaves out what is denied, and asks git what is ignored only when the answer may have changed.

    Given the snapshot from `before` the jobs, it keeps all that this held, however it has grown.
    """

    def __init__(
        self, contents: Contents, home: Home, project: Path, deny: Iterable[str], before: Snapshot | None
    ) -> None:
        super().__init__(contents, home, project, "in place")
        self._denied, self._before = DenyList(deny, project), before
        places = (*self._denied.paths, *self._denied.roots)
        self._denies = any(
            project.is_relative_to(each) or Path(each).is_relative_to(project) for each in places
        )
        self.files = self._bytes = self._read_bytes = 0
        # Where a first scan began, until it has grown large enough to be measured ahead.
        self._unmeasured: str | None = None
        self._answers, self._marks = contents.folder / "ignored.json", set[str]()
        self._known_marks: set[str] = set()
        with suppress(OSError, ValueError):
            self._known_marks, self.ignored, self.wholly_ignored = map(
                set, json.loads(self._answers.read_bytes())
            )

    def take(self, start: str) -> Snapshot:
        if start or not self._is_known(".git/index", ".git/info/exclude"):
            self.ask_git()
        if not self._before and not self.contents.has_seen(self.tree, start):
            self._unmeasured = start
        snapshot = self.scan(start)
        if self.checkouts and not start:
            # Only git knows of a git folder that has another name, so that has it asked each time.
            self._marks -= {f"{os.path.relpath(each, self.root)}/" for each in self.left_out}
            answers = (self._marks, self.ignored, self.wholly_ignored)
            write_whole(self._answers, json.dumps(list(map(list, answers))).encode())
        # A scan lists what is in a folder, but `chmod -R` changes the folder too.
        return snapshot.edited({start or TOP: self._folder(start, os.lstat(f"{self.root}/{start}"))})

    @property
    def tops(self) -> frozenset[str]:
        return frozenset(str(Path(self.root, each)) for each in self.repositories)

    def _measure(self, start: str) -> None:
        """Finding out by reading that it is past the bound would take long, and fill the store."""
        pending, so_far = [start], (self.files, self._bytes)
        self._unmeasured, self.files, self._bytes = None, 0, 0
        while pending:
            with suppress(OSError):
                for name, found in self.listed(folder := pending.pop())[1].items():
                    pending += [joined(folder, name)] * is_folder(self.stand_in(joined(folder, name), found))
        self.files, self._bytes = so_far

    def _is_known(self, *paths: str) -> bool:
        """Whether these are as they were when git was last asked."""
        marks = {"asked"}
        for path in paths:
            with suppress(OSError):
                found = os.lstat(f"{self.root}/{path}")
                marks.add(f"{path} {found.st_ino} {found.st_ctime_ns}")
        self._marks |= marks
        return marks <= self._known_marks

    def ask_git(self) -> None:
        if not self.checkouts:
            self.ignored, self.wholly_ignored = set(), set()
        super().ask_git()

    def must_ask_git(self, folder: str, files: Stats, folders: Stats) -> bool:
        large = [name for name, found in files.items() if found.st_size > MOST_SMALL_BYTES]
        marks = {f"{joined(folder, name)}/" for name in (*folders, *large)}
        self._marks |= marks
        has_rules = ".gitignore" in files and not self._is_known(joined(folder, ".gitignore"))
        return bool(self.checkouts) or has_rules or not marks <= self._known_marks

    def listed(self, folder: str) -> tuple[Stats, Stats]:
        files, folders = super().listed(folder)
        for listing in (files, folders) if self._denies else ():
            for name in list(listing):
                if self._denied.closes(f"{self.root}/{joined(folder, name)}", listing is folders):
                    del listing[name]
        size = sum(found.st_size for found in files.values())
        for name in (
            [n for n in files if files[n].st_size > MOST_SMALL_BYTES] if size > MOST_SMALL_BYTES else ()
        ):
            if is_among(path := joined(folder, name), self.ignored) and not is_file(self._held(path)):
                folders[name] = files.pop(name)
                size -= folders[name].st_size
        self.files, self._bytes = self.files + len(files) + 1, self._bytes + size
        share = max(self.files / MOST_FILES, self._bytes / MOST_BYTES)
        if not self._before and share > 1:
            raise PastTheBound
        if self._unmeasured is not None and share > 0.1:
            self._measure(self._unmeasured)
        return files, folders

    def stand_in(self, path: str, found: os.stat_result) -> Version:
        source = f"{self.root}/{path}"
        if not is_folder(Version(found.st_mode)):
            self.large[path] = found.st_mode
            return self.unread(found)
        entry = super().stand_in(path, found)
        if entry.kind == UNKEPT and not is_folder(self._held(path)):
            return Version(UNKEPT, f"{_fingerprint(source)}/")
        return self._folder(path, found)

    def _folder(self, path: str, found: os.stat_result) -> Version:
        return Version(mode_of(found), attributes=attributes_of(f"{self.root}/{path}", found))

    def read(self, path: str, found: os.stat_result, folder: int) -> Version | None:
        self._read_bytes += found.st_size
        if self._before and self._read_bytes > MOST_BYTES:
            self._read_bytes -= found.st_size
            return self.unread(found)
        entry = super().read(path, found, folder)
        return entry and entry._replace(attributes=attributes_of(f"{self.root}/{path}", found))

    def unread(self, found: os.stat_result) -> Version:
        changed_at = found.st_ctime_ns if is_folder(Version(found.st_mode)) else found.st_mtime_ns
        return Version(UNKEPT, f"{found.st_ino} {changed_at} {found.st_size}")

    def must_open(self, place: str, found: os.stat_result) -> bool:
        """True of what the jobs closed, and of a folder that git can enter though it cannot be listed."""
        if is_folder(Version(found.st_mode)) and found.st_mode & 0o500 == 0o100:
            return True
        held = self._held(os.path.relpath(place, self.root))
        is_large = held and held.kind == UNKEPT and held.content.endswith("/")
        return bool(self._before) and not is_large and held != self.unread(found)

    def _held(self, path: str) -> Version | None:
        return self._before.at(path) if self._before else None


def _fingerprint(folder: str) -> int:
    """Changes when a large folder is replaced, or a package in it is. Caches in it do not count."""
    marks = []
    for place in (folder, *map(str, Path(folder).glob("lib/*/site-packages"))):
        with suppress(OSError), os.scandir(place) as entries:
            for entry in islice(entries, _MOST_FINGERPRINTED):
                if not entry.name.startswith((".", "__pycache__")):
                    found = entry.stat(follow_symlinks=False)
                    is_folder_here = entry.is_dir(follow_symlinks=False)
                    marks.append(
                        (
                            entry.name,
                            found.st_ino,
                            0 if is_folder_here and place != folder else found.st_mtime_ns,
                        )
                    )
    return zlib.crc32(ascii(sorted(marks)).encode())


@dataclass(frozen=True)
class _Look:
    """What a scan found. With no snapshot, `problem` says why there will be no undo."""

    project: Path
    snapshot: str | None
    # The project's top, and each folder in it that holds a `.git`.
    repositories: frozenset[str]
    unkept: tuple[str, ...] = ()
    problem: str | None = None
    files: int = 0
    closed: tuple[str, ...] = ()


def _scan(
    contents: Contents,
    home: Home,
    project: Path,
    cwd: Path,
    deny: Iterable[str],
    before: str | None,
    opener: Opener,
) -> _Look:
    earlier = None if before is None else Snapshot(contents, before)
    scanner = _Scanner(contents, home, project, deny, earlier)
    start = "" if cwd == project else str(cwd.relative_to(project))
    try:
        opener.open(str(cwd))
        snapshot = scanner.take(start) if before is None or cwd.is_dir() else Snapshot(contents)
        while opener.open_all([f"{project}/{path}" for path in scanner.unreadable], scanner.must_open):
            snapshot = (scanner := _Scanner(contents, home, project, deny, earlier)).take(start)
        closed = {
            path: entry._replace(mode=mode_of(found))
            for place, found in opener.opened.items()
            if (entry := snapshot.at(path := os.path.relpath(place, project))) and entry.kind != UNKEPT
        }
        snapshot = snapshot.edited(closed) if closed else snapshot
        contents.flush()
    except PastTheBound:
        contents.forget_seen(lambda tree: tree != scanner.tree)
        what = f"there is no undo in {cwd}: it holds over {MOST_FILES:,} files or {MOST_BYTES >> 30} GiB"
        problem = warning(
            "W-GIT-001", f"{what} that git does not ignore", "pass a smaller cwd, or ignore more"
        )
        return _Look(project, None, scanner.tops, problem=problem, files=MOST_FILES)
    unkept = tuple(path for path in sorted(scanner.large) if not cache_around(path))
    return _Look(project, snapshot.id, scanner.tops, unkept, files=scanner.files, closed=tuple(closed))


def _look(home: Home, folder: Path, cwd: Path, deny: tuple[str, ...]) -> _Look:
    project = cwd
    try:
        with explained(f"there is no undo for jobs in {cwd}", "mend that"):
            project = cwd if project_of(cwd) == cwd else Repository.for_copy(cwd).top
            with project_contents(home, project) as contents, Opener(cwd) as opener:
                hold(contents.folder, folder)
                return _scan(contents, home, project, cwd, deny, None, opener)
    except MurError as error:
        what = error.what if error.code == "E-GIT-001" else f"there is no undo: {error.what}"
        return _Look(
            project, None, frozenset([str(project)]), problem=warning("W-GIT-001", what, error.remedy)
        )


def _begin(home: Home, folder: Path, span: "Span", look: _Look) -> tuple[Record, Guard]:
    number, cwd = max(record_numbers(folder), default=0) + 1, span.cwd
    guard = Guard(folder, (cwd, *span.git_folders), sorted({str(project_of(cwd)), *look.repositories}))
    with Opener(*guard.writable) as opener:
        guard.files, git_dirs = guard.now(opener)
        guard.closed = tuple(opener.opened)
    # What a job that is still running has planted is not the user's.
    for other in open_guards(home).values():
        theirs = {path for path in guard.files if other.covers(path) and is_among(path, other.private)}
        guard.files = {path: found for path, found in guard.files.items() if path not in theirs}
        guard.files |= {
            p: found for p, found in other.files.items() if guard.covers(p) and is_among(p, git_dirs)
        }
    for index, git_dir in enumerate(filter(guard.covers, git_dirs)):
        guard.private[git_dir] = folder / f"git/{number}-{index}", inodes(git_dir)
    for made in (folder / "git", home.private / "guards"):
        made.mkdir(parents=True, exist_ok=True)
    store_kept(guard_file(home, folder, number), guard)
    watched = filter(is_repository, guard.tops) if look.snapshot is not None else ()
    refs = {top: Git(Path(top)).refs(*WATCHED_REFS) for top in watched}
    changes = ChangeSet(look.snapshot or "", look.snapshot or "")
    record = Record(look.project, cwd, Changes(number, diffstat=None), changes, unkept=look.unkept)
    record.watch = Watch(span.deny, refs, look.snapshot is not None)
    if look.snapshot is not None:
        hold(store_folder(home, look.project), folder)
    record.write(folder)
    return record, guard


def _guard(home: Home, folder: Path, record: Record, guard: Guard, opener: Opener) -> None:
    if guard.is_disturbed(opener):
        from mur_mcp.workspace.guard import take_back  # only a job that wrote there needs it

        with locked(home.private / "guards"):
            # An approval may have changed it since.
            stored = open_guards(home).get(guard_file(home, folder, record.summary.number), guard)
            record.held_back |= take_back(home, replace(stored, tops=guard.tops), opener)


def finish(home: Home, folder: Path, number: int, *, is_late: bool = False) -> tuple[Record, _Look | None]:
    """Ends the record of jobs that are gone. Any server may do it, for one that died."""
    with locked(folder), ExitStack() as stack:
        record, look = load_record(folder, number), None
        assert record
        if not (watch := record.watch):
            return record, None
        file = guard_file(home, folder, number)
        guard = load_kept(file, Guard) if file.exists() else Guard(folder, (), [])
        opener = stack.enter_context(Opener(record.cwd, *guard.writable))
        # First, since the scan runs git.
        _guard(home, folder, record, guard, opener)
        if record.held_back:
            record.write(folder)
        notes = []
        if watch.has_snapshot:
            with project_contents(home, record.project) as contents:
                look = _scan(
                    contents, home, record.project, record.cwd, watch.deny, record.changes.before, opener
                )
                record.closed = look.closed
                if made := look.repositories - set(guard.tops):
                    _guard(home, folder, record, replace(guard, tops=[*guard.tops, *made]), opener)
                notes = _describe(folder, record, contents, look.snapshot or "")
                contents.flush()
            notes += _git_notes(watch, look, guard.closed_since(opener))
        if is_late and record.summary.state:
            notes.append("these changes were recorded after the job's end, so they may hold later edits too")
        record.summary = replace(record.summary, notes=tuple(notes), warnings=_warnings(record))
        record.watch = None
        record.write(folder)
        file.unlink(missing_ok=True)
    return record, look


def _describe(folder: Path, record: Record, contents: Contents, after: str) -> list[str]:
    """Sets the record's changes. Returns the notes on what they lack."""
    changes = ChangeSet(record.changes.before, after)
    paths = changes.paths(contents)
    record.changes = replace(changes, ignored=tuple(sorted(set(filter(None, map(cache_around, paths))))))
    if paths := {path: change for path, change in paths.items() if not cache_around(path)}:
        summary = described(record.summary, paths, record.project, "applied")
        diffstat = write_diff(paths, contents, diff_file(folder, summary.number), binaries=False)
        folders = f"{summary.count} folder{'s' * (summary.count > 1)} changed"
        record.summary = replace(summary, diffstat=folders if diffstat == "no changes" else diffstat)
    lacking: dict[str, list[str]] = {"removed": [], "changed or replaced": [], "made": []}
    for path, (old, new, *_) in changes.unkept(contents).items():
        if not cache_around(path):
            name = path + "/" * any(side and side.content.endswith("/") for side in (old, new))
            lacking["removed" if not new else "changed or replaced" if old else "made"].append(name)
    return [
        f"undo does not cover {few(names)}: {happened} while the job ran, and not kept (large or unreadable)"
        for happened, names in lacking.items()
        if names
    ]


def _git_notes(watch: Watch, look: _Look, closed: set[str]) -> list[str]:
    """No git folder is kept, so these say what became of each."""
    before, now = watch.refs.keys(), set(filter(is_repository, {*watch.refs, *look.repositories}))
    notes = []
    for happened, tops in (("removed", before - now), ("made", now - before)):
        if names := [os.path.relpath(f"{top}/.git", look.project) for top in sorted(tops)]:
            notes.append(f"undo does not cover {few(names)}: {happened} while the job ran, and not kept")
    if names := [os.path.relpath(path, look.project) for path in sorted(closed)]:
        notes.append(
            f"undo does not cover {few(names)}: closed to you while the job ran; chmod u+rwx opens it"
        )
    return notes + [note for top in sorted(before & now) for note in moved_refs(Path(top), watch.refs[top])]


def _warnings(record: Record) -> tuple[str, ...]:
    found = []
    if later := record.summary.runs_later:
        found.append(later_warning(later, f"changed in {record.project} while a job ran there"))
    if record.held_back:
        names = [path.removeprefix(f"{record.project}/") for path in sorted(record.held_back)]
        what = f"changes to {few(names)} were held back, since git would run them unconfined"
        found.append(
            warning("W-RUN-001", what, f"if they are wanted, apply with paths {json.dumps(names[:6])}")
        )
    return tuple(found)


# By group, and by the folder of each job or fleet that has joined one.
_spans: "WeakValueDictionary[object, Span]" = WeakValueDictionary()


class Span:
    """The jobs of one group in one folder. Those that overlap share a record, which the last one out ends."""

    def __init__(self, home: Home, cwd: Path, git_folders: tuple[Path, ...], deny: tuple[str, ...]) -> None:
        self._home, self.cwd, self.git_folders, self.deny = home, cwd, git_folders, deny
        self._turn, self._jobs, self._scans = anyio.Lock(), 0, 0
        self._latest: _Look | None = None
        self._open: tuple[Path, Record, Guard] | None = None

    @classmethod
    def of(
        cls, home: Home, group: str | None, cwd: Path, git_folders: tuple[Path, ...], deny: tuple[str, ...]
    ) -> "Span":
        span = cls(home, cwd, git_folders, deny)
        return _spans.setdefault((home, group, cwd, deny), span) if group else span

    @staticmethod
    def joined_by(folder: Path | None) -> "Span | None":
        span = _spans.get(folder)
        return span if span and span._open else None

    async def prepare(self, folder: Path) -> str | None:
        """Returns why there will be no undo, if so."""
        arrived = self._scans
        async with self._turn:
            return (await self._look(folder, arrived)).problem

    async def join(self, folder: Path, warn: Callable[[str], None]) -> tuple[Path, Record, Guard]:
        """Returns the job's record and the folder that holds it. However it ends, `leave` must follow."""
        # It counts from now, so that the record is not ended and begun again just before its turn.
        arrived, self._jobs, _spans[folder] = self._scans, self._jobs + 1, self
        async with self._turn:
            look = await self._look(folder, arrived)
            if not self._open:
                with explained("the job's record cannot be begun", "mend that, then resume the job"):
                    self._open = folder, *await in_own_thread(_begin, self._home, folder, self, look)
        if look.problem:
            warn(look.problem)
        return self._open

    @property
    def files(self) -> int:
        """How many the last scan found."""
        return self._latest.files if self._latest else 0

    async def leave(self) -> tuple[Path, Changes] | None:
        """Git's files are put back for each job. Only the last one out gets the changes, and their folder."""
        try:
            async with self._turn:
                if not self._open:
                    return None
                folder, record, guard = self._open
                if self._jobs > 1 and not guard.is_plainly_undisturbed():
                    await in_own_thread(self._guard_between, folder, record, guard)
                # The others may have left meanwhile without a turn, if they were cancelled.
                if self._jobs > 1:
                    return None
                self._open = None
                record, look = await in_own_thread(finish, self._home, folder, record.summary.number)
                if look:
                    self._latest, self._scans = look, self._scans + 1
                return folder, record.summary
        finally:
            self._jobs -= 1

    def _guard_between(self, folder: Path, record: Record, guard: Guard) -> None:
        known = dict(record.held_back)
        with Opener(*guard.writable) as opener:
            _guard(self._home, folder, record, guard, opener)
        if record.held_back != known:
            record.write(folder)

    async def _look(self, folder: Path, arrived: int) -> _Look:
        """A scan that ended while the caller waited for its turn is as good as a new one."""
        if not self._latest or (self._scans == arrived and not self._open):
            self._latest = await in_own_thread(_look, self._home, folder, self.cwd, self.deny)
            self._scans += 1
        return self._latest
