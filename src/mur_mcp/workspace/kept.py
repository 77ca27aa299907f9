"""What is kept of a job's files once it has ended: reading it, sending it, discarding and collecting it."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.event_loop import in_own_thread
from mur_mcp.files import locked, try_lock
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.applicable import Applicable
from mur_mcp.workspace.changes import (
    Base,
    Change,
    Changes,
    ChangeSet,
    CopyRecord,
    Record,
    State,
    diff_file,
    hold,
    load_kept,
    load_record,
    record_numbers,
)
from mur_mcp.workspace.copy import trim_spares
from mur_mcp.workspace.in_place import finish
from mur_mcp.workspace.isolated import absorb_bundle
from mur_mcp.workspace.snapshot import is_file, reachable
from mur_mcp.workspace.store import Contents, explained, project_contents, projects_folder
from mur_mcp.workspace.views import FileChange, file_changes, hunks
from mur_mcp.workspace.workspace import WorkspaceMachine, save

T = TypeVar("T")


@dataclass(frozen=True)
class KeptChanges:
    """One attempt's record in a job's or a fleet's folder; with no number, the latest."""

    machine: WorkspaceMachine
    folder: Path
    number: int | None = None

    def record(self) -> Record:
        if record := load_record(self.folder, self.number):
            return record
        if not self.folder.is_dir():
            what = f"those changes are not on this machine: they were left in {self.folder}"
            raise MurError("E-ARG-006", what, "fetch them from the node that ran the job")
        raise MurError("E-ARG-006", "the job has no record of changes", "resume it")

    @property
    def project(self) -> Path:
        return self.record().project

    @property
    def is_open(self) -> bool:
        """Whether a job may have done something that is not on record yet."""
        record = load_record(self.folder, self.number)
        return bool(record and record.is_open)

    def original(self, path: Path) -> Path:
        """The user's path for one in a copy that has another path."""
        root, record = JobFolder(self.folder).work, load_record(self.folder, self.number)
        return (
            record.project / path.relative_to(root)
            if record and record.copy and path.is_relative_to(root)
            else path
        )

    @property
    def diff(self) -> Path:
        """Absent if nothing changed in place."""
        return diff_file(self.folder, self.number or max(record_numbers(self.folder), default=0))

    def summary(self) -> Changes:
        return self.record().summary

    def includes(self, other: "KeptChanges") -> bool:
        """Whether all the other's work is in this copy's, as a followed job's or an earlier attempt's is."""
        ours, theirs = self.record(), other.record()
        steps = {(step.before, step.after) for step in ours.steps} if ours.copy else set()
        return bool(steps and theirs.copy) and all(
            (step.before, step.after) in steps for step in theirs.steps
        )

    async def save(self) -> Changes:
        """For a job whose server died, or could not save."""
        record = self.record()
        if record.watch:
            with explained("the job's changes are not recorded yet", "mend that, and run `mur-mcp gc`"):
                number = record.summary.number
                await in_own_thread(lambda: finish(self.machine.home, self.folder, number, is_late=True))
        elif record.copy and record.summary.number == max(record_numbers(self.folder)):
            await save(self.machine, self.folder)
        return self.summary()

    async def touched(self) -> set[str]:
        """The files that an apply would write or remove."""
        return await self._read(lambda *given: {p for p, each in _shown(*given).items() if each.is_to_a_file})

    async def files(self) -> list[FileChange]:
        return await self._read(lambda record, contents: file_changes(_shown(record, contents), contents))

    async def patch(self, file: FileChange) -> bytes:
        return await self._read(lambda _, contents: hunks(file, contents))

    async def size(self) -> int:
        """The bytes of the files that the job wrote."""

        def add_up(record: Record, contents: Contents) -> int:
            layers = record.copy.layers.values() if record.copy else ()
            sets = (record.changes, *(ChangeSet("", layer) for layer in layers))
            written = (each.after for changes in sets for each in changes.paths(contents).values())
            return sum(entry.size for entry in written if entry and is_file(entry))

        return await self._read(add_up)

    async def discard(self) -> None:
        """Leaves a record of no changes, so a resumed job starts afresh. A branch stays."""

        def empty(record: Record, contents: Contents) -> None:
            with locked(self.folder):
                record, before = self.record(), record.changes.before
                summary = Changes(record.summary.number, record.summary.branch)
                if copy := record.copy:
                    for leftover in (JobFolder(self.folder).work, self.folder / "layers") * bool(
                        copy.on_disk
                    ):
                        remove_tree(leftover)
                    JobFolder(self.folder).diff.unlink(missing_ok=True)
                    copy = CopyRecord(copy.base, (), before, refs_at=copy.refs_at, branch=copy.branch)
                replace(
                    record,
                    summary=summary,
                    changes=ChangeSet(before, before),
                    copy=copy,
                    merges=[],
                    held_back={},
                ).write(self.folder)
                self.diff.unlink(missing_ok=True)
            # A holder that is gone is what sets the collector going.
            hold(contents.folder, self.folder / "discarded")

        await self._read(empty)

    async def bundle(self) -> None:
        """Puts the contents that the records need into the folder, so that it can go to another machine."""

        def fill(_: Record, contents: Contents) -> None:
            with closing(Contents(self.folder / "changes/bundle")) as bundle:
                for record in _records_in(self.folder):
                    bundle.borrow(contents, record.copy.git_contents() if record.copy else ())
                    for changes in record.change_sets():
                        bundle.borrow(contents, changes.needs(contents))

        if record_numbers(self.folder):
            await self._read(fill)

    async def _read(self, function: Callable[[Record, Contents], T]) -> T:
        def read() -> T:
            record = self.record()
            with project_contents(self.machine.home, record.project) as contents:
                absorb_bundle(contents, self.folder)
                return function(record, contents)

        with explained("the job's changes cannot be read", "mend that, and try again"):
            return await in_own_thread(read)


def state_of(folder: Path, number: int) -> State | None:
    return record.summary.state if (record := load_record(folder, number)) else None


def _shown(record: Record, contents: Contents) -> dict[str, Change]:
    return (
        Applicable(record, record.copy, contents).brought if record.copy else record.changes.sources(contents)
    )


def _records_in(folder: Path) -> list[Record]:
    return [record for number in record_numbers(folder) if (record := load_record(folder, number))]


async def collect_copies(machine: WorkspaceMachine) -> None:
    """Removes what only forgotten runs needed."""
    with explained("old copies cannot be removed", "mend that, and run `mur-mcp gc`"):
        await in_own_thread(_collect, machine.home, machine.settings.spare_copies_max_bytes)


def _collect(home: Home, most_spare_bytes: int) -> None:
    trim_spares(home, most_spare_bytes)
    for folder in projects_folder(home).glob("*"):
        if folder.suffix == ".unwanted":
            remove_tree(folder)
        elif not folder.suffix:
            # A damaged record may need anything, so its store is left as it is.
            with folder.with_suffix(".use").open("a") as lock, suppress(MurError):
                if try_lock(lock.fileno()):
                    _collect_store(folder)


def _collect_store(folder: Path) -> None:
    holders, spares = (
        list(folder.glob("holders/*")),
        [each.name.split("-") for each in folder.glob("spares/*")],
    )
    gone = [link for link in holders if not link.exists()]
    # A merge that was killed has yet to be cleared up.
    if (folder / "journal.json").exists():
        return
    if len(gone) == len(holders) and not spares:
        remove_tree(folder)
    if not gone or not folder.exists():
        return
    records = [record for link in holders for record in _records_in(link.readlink())]
    kept = [record.copy for record in records if record.copy]
    bases, started_from = [copy.base for copy in kept], {copy.base.name for copy in kept}
    for file in folder.glob("bases/*.json"):
        if (base := load_kept(file, Base)).holder.exists() or base.name in started_from:
            bases.append(base)
        else:
            file.unlink()
            file.with_suffix(".lock").unlink(missing_ok=True)
    copies = {copy.on_disk for copy in kept} | {tree for _, _, tree, _ in spares}
    with closing(Contents(folder)) as contents:
        roots = contents.forget_seen(lambda tree: not tree.startswith("copy") or tree in copies)
        roots |= {base.snapshot for base in bases} | {snapshot for *_, snapshot in spares}
        sets = (changes for record in records for changes in record.change_sets())
        roots |= {side for changes in sets for side in (changes.before, changes.after)}
        packs = {checkout.pack for base in bases for checkout in base.checkouts.values()}
        contents.keep_only(reachable(contents, roots).union(packs, *(copy.git_contents() for copy in kept)))
    for leftover in (*gone, *folder.glob("git-*")):
        leftover.unlink() if leftover.is_symlink() else remove_tree(leftover)
