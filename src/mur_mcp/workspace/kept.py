"""What is kept of a job's files once it has ended: applying it, sending it, and collecting it."""

import os
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import locked, try_lock
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.changes import Base, Change, Changes, Record, load_kept, load_record, record_numbers
from mur_mcp.workspace.copy import trim_spares
from mur_mcp.workspace.isolated import absorb_bundle
from mur_mcp.workspace.merge import conflict_error, plan
from mur_mcp.workspace.planted import flag_applied
from mur_mcp.workspace.snapshot import Entry, in_git_folder, is_folder, reachable, same
from mur_mcp.workspace.store import (
    Contents,
    explained,
    in_own_thread,
    project_contents,
    projects_folder,
    store_folder,
)
from mur_mcp.workspace.users_folder import UsersFolder
from mur_mcp.workspace.workspace import WorkspaceMachine, save


@dataclass(frozen=True)
class Applied:
    """What an apply did to the user's folder."""

    # Written or removed.
    files: tuple[str, ...]
    # How many were as the job left them already.
    unchanged: int
    warnings: tuple[str, ...]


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
        raise MurError("E-ARG-006", "the job never got its copy, so it has no changes", "resume it")

    @property
    def project(self) -> Path:
        return self.record().project

    @property
    def is_open(self) -> bool:
        """Whether the folder may hold work that is nowhere else."""
        record = load_record(self.folder, self.number)
        return bool(record and record.open_copy)

    def original(self, path: Path) -> Path:
        """The user's path for one in a copy that has another path."""
        root, record = JobFolder(self.folder).work, load_record(self.folder, self.number)
        return record.project / path.relative_to(root) if record and path.is_relative_to(root) else path

    async def save(self) -> Changes:
        """For a job whose server died, or could not save."""
        if self.folder.is_dir():
            await save(self.machine, self.folder)
        return self.record().summary

    async def apply(self) -> Applied:
        """Needs only the changes to be on record, so work whose branch could not be made can still be had."""
        with explained("the changes cannot be applied", "mend that, and apply again"):
            return await in_own_thread(self._apply)

    async def bundle(self) -> None:
        """Puts the contents that the records need into the folder, so that it can go to another machine."""
        with explained("the job's changes cannot be sent", "apply them on the node that ran it"):
            await in_own_thread(self._bundle)

    def _bundle(self) -> None:
        for record in _records_in(self.folder):
            with (
                project_contents(self.machine.home, record.project) as contents,
                closing(Contents(self.folder / "changes/bundle")) as bundle,
            ):
                for changes in record.change_sets():
                    bundle.borrow(contents, changes.needs(contents))

    def _apply(self) -> Applied:
        home, project = self.machine.home, self.project
        if not project.is_dir() or project.resolve() != project:
            raise MurError("E-ARG-004", f"{project} is gone, or now leads elsewhere", "put the folder back")
        with (
            project_contents(home, project) as contents,
            locked(store_folder(home, project).with_suffix(".apply")),
            locked(self.folder),
        ):
            record, folder = self.record(), UsersFolder(project, contents)
            contents.make_durable()
            absorb_bundle(contents, self.folder)
            if record.journal:
                folder.clear_up_after(record.journal)
                record.applies.append(record.journal.effect)
            changes = _to_apply(record, contents)
            writes, conflicts = plan([changes], folder)
            if conflicts := conflicts | folder.taken_in_another_case(writes):
                remedy = "nothing was changed; set your edits to them aside, or merge by hand from the diff"
                raise conflict_error(conflicts, f"the job's changes and {project}", remedy)
            record.journal = journal = folder.journal_for(writes)
            try:
                folder.carry_out(writes, journal, lambda: record.store(self.folder, contents, durable=True))
                record.applies += [journal.effect] * bool(writes)
            finally:
                record.journal = None
                record.store(self.folder, contents)
        files = tuple(path for path in sorted(writes) if _is_file_change(folder.at(path), writes[path]))
        wanted = {path for path, each in changes.items() if _is_file_change(each.before, each.after)}
        written = [path for path in files if writes[path]]
        flag = flag_applied(project, written, _hooks_path(record) if written else None)
        left = record.summary.ignored and f"ignored files were not applied: {record.summary.ignored}"
        warnings = (flag, left, *(() if changes else record.summary.warnings))
        return Applied(files, len(wanted - set(files)), tuple(filter(None, warnings)))


def _to_apply(record: Record, contents: Contents) -> dict[str, Change]:
    """Each path with the versions that a chain's steps gave it, since one may have been applied."""
    changes, git_dir = record.changes.paths(contents), record.base.checkouts[""].repository.common_dir
    between = defaultdict(list)
    for step in record.steps if len(record.steps) > 1 else ():
        for path, change in step.sources(contents).items():
            changes.setdefault(path, Change(change.before, change.before))
            between[path].append(change.after)
    return {
        path: change._replace(between=tuple(between[path]))
        for path, change in changes.items()
        if not (change.ignored or in_git_folder(path) or (record.project / path).is_relative_to(git_dir))
    }


def _is_file_change(before: Entry | None, after: Entry | None) -> bool:
    return not same(before, after) and any(side and not is_folder(side) for side in (before, after))


def _hooks_path(record: Record) -> str | None:
    repository = record.base.checkouts[""].repository
    # The last is our own override.
    paths = repository.git.fields("config", "-z", "--get-all", "core.hooksPath", accept=range(256))[:-1]
    return os.path.relpath(repository.top / paths[-1], repository.top) if paths else None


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
    if len(gone) == len(holders) and not spares:
        remove_tree(folder)
    if not gone or not folder.exists():
        return
    records = [record for link in holders for record in _records_in(link.readlink())]
    bases, started_from = [record.base for record in records], {record.base.name for record in records}
    for file in folder.glob("bases/*.json"):
        if (base := load_kept(file, Base)).holder.exists() or base.name in started_from:
            bases.append(base)
        else:
            file.unlink()
            file.with_suffix(".lock").unlink(missing_ok=True)
    copies = {record.open_copy for record in records} | {tree for _, _, tree, _ in spares}
    with closing(Contents(folder)) as contents:
        roots = contents.forget_seen(lambda tree: not tree.startswith("copy") or tree in copies)
        roots |= {base.snapshot for base in bases} | {snapshot for *_, snapshot in spares}
        sets = (changes for record in records for changes in record.change_sets())
        roots |= {side for changes in sets for side in (changes.before, changes.after)}
        packs = {checkout.pack for base in bases for checkout in base.checkouts.values()}
        contents.keep_only(reachable(contents, roots | {record.start for record in records}) | packs)
    for leftover in (*gone, *folder.glob("git-*")):
        leftover.unlink() if leftover.is_symlink() else remove_tree(leftover)
