"""An isolated workspace from start to end: its copy is filled, shown to the job, recorded and given up."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, warning
from mur_mcp.files import holds_home, locked, real, replacing
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.applicable import Applicable, is_rebuilt
from mur_mcp.workspace.base import Wanted, base_file, shared_base
from mur_mcp.workspace.branch import Exporter, checkout_around
from mur_mcp.workspace.changes import (
    Base,
    Change,
    Changes,
    ChangeSet,
    CopyRecord,
    Record,
    cache_around,
    described,
    diff_file,
    few,
    hold,
    load_record,
    write_diff,
)
from mur_mcp.workspace.copy import Copy, Layer, give_spare, new_copy, stacked, take_spare, trim_spares
from mur_mcp.workspace.git import Repository
from mur_mcp.workspace.history import git_folder_of, read_history, with_jobs_index
from mur_mcp.workspace.merge import conflict_error, plan
from mur_mcp.workspace.snapshot import (
    FOLDER,
    Snapshot,
    Version,
    in_git_folder,
    is_among,
    is_file,
    is_folder,
    joined,
    parents,
    within,
)
from mur_mcp.workspace.store import Contents, project_contents, short_hash


def layer_of(folder: Path, project: Path, shared: str) -> Path:
    """Takes the writes to a shared folder while the job runs."""
    return folder / "layers" / short_hash(project / shared) / "upper"


def base_for(home: Home, cwd: Path, wanted: Wanted, known: Sequence[Record] = ()) -> tuple[Path, Base]:
    """The project, and its base: that of a known record if one will do, or else the key's."""
    if known:
        project = known[0].project
    else:
        project = (Repository.around(cwd) if wanted.branch else Repository.for_copy(cwd)).top
    # A copy at the project's path would hide either of these.
    if home.root.is_relative_to(project) or holds_home(project):
        wanted = replace(wanted, remapped=False)
    with project_contents(home, project) as contents:
        for base in (each.copy.base for each in known if each.copy):
            is_here = base_file(contents, base.name).exists()
            if (
                is_here
                and base.remapped == wanted.remapped
                and (base.checkouts[""].commit or not wanted.branch)
            ):
                return project, base
        return project, shared_base(contents, home, project, wanted)


def begin(home: Home, cwd: Path, wanted: Wanted, branch: str, follows: Sequence[Path]) -> Record:
    """Stores the record of a new attempt, which holds the last one's changes until its copy is filled."""
    folder, earlier = wanted.holder, load_record(wanted.holder)
    project, base = base_for(home, cwd, wanted, _records_around(cwd, (folder, *follows)))
    if earlier and earlier.copy:
        summary = replace(earlier.summary, number=earlier.summary.number + 1)
        record = replace(earlier, summary=summary, copy=replace(earlier.copy, base=base), merges=[])
    else:
        name = branch or "mur-mcp/" + "/".join(folder.parts[-2:]).removeprefix("runs/")
        copy = CopyRecord(base, (), base.snapshot, refs_at=f"refs/{name}", branch=branch)
        record = Record(project, cwd, Changes(1), ChangeSet(base.snapshot, base.snapshot), copy)
    with project_contents(home, project) as contents:
        absorb_bundle(contents, folder)
        record.store(folder, contents)
    return record


def _records_around(cwd: Path, folders: Sequence[Path]) -> list[Record]:
    return [
        each for each in map(load_record, folders) if each and each.copy and cwd.is_relative_to(each.project)
    ]


def absorb_bundle(contents: Contents, folder: Path) -> None:
    """Takes in the contents that came with a record from another machine."""
    if (folder / "changes/bundle").exists():
        with closing(Contents(folder / "changes/bundle")) as bundle:
            contents.borrow(bundle, bundle.names())
        hold(contents.folder, folder)


def fill(home: Home, folder: Path, record: Record, follows: Sequence[Path]) -> None:
    """The copy holds the base, with the changes of earlier attempts and of the jobs that this one follows."""
    kept = record.copy
    assert kept
    base, root = kept.base, JobFolder(folder).work
    leaders = [e for e in _records_around(record.cwd, follows) if e.project.is_relative_to(record.project)]
    with project_contents(home, record.project) as contents, locked(folder):
        _combine(contents, record, kept, [_moved(home, contents, each, record.project) for each in leaders])
        remove_tree(root)
        tree, held = take_spare(contents, root)
        wanted = as_copied(Copy(contents, root, tree), kept, record.project)
        try:
            Copy(contents, root, tree).check_out(held, wanted)
        except (OSError, MurError):
            if not held.id:
                raise
            # Somebody has tampered with the spare, or the power failed.
            tree, held = new_copy(contents, root)
            Copy(contents, root, tree).check_out(held, wanted)
        remove_tree(folder / "layers")
        for path, source in base.shared.items() if base.remapped else ():
            (layer := layer_of(folder, record.project, path)).mkdir(parents=True)
            if source.is_dir():
                layer.chmod(source.stat().st_mode | 0o700)
            if written := kept.layers.get(path):
                Layer(contents, layer).check_out(Snapshot(contents), Snapshot(contents, written))
        work = root / record.cwd.relative_to(record.project)
        if real(work) != work:
            what = f"in the job's copy, cwd {record.cwd} is a link"
            raise MurError("E-ARG-004", what, "pass a folder of the sources")
        work.mkdir(parents=True, exist_ok=True)
        kept.on_disk = tree
        record.store(folder, contents)


def _git_folders(base: Base, snapshot: Snapshot) -> list[str]:
    """Those of the base's repositories whose folders are still there."""
    repositories = (path for path, checkout in base.checkouts.items() if checkout.repository.exists)
    return [joined(path, ".git") for path in repositories if not path or is_folder(snapshot.at(path))]


def as_copied(copy: Copy, kept: CopyRecord, project: Path) -> Snapshot:
    """What the copy is given: the start with the job's git folders, relocated if it has another path."""
    start, base, git = (Snapshot(copy.contents, each) for each in (kept.start, kept.base.snapshot, kept.git))
    if git.id:
        start = start.edited(
            {path: entry for path in _git_folders(kept.base, start) if (entry := git.at(path))}
        )
    unchanged = [path for path in kept.base.relocated if start.at(path) == base.at(path)]
    return copy.relocated(start, unchanged, project) if unchanged else start


def _moved(home: Home, contents: Contents, leader: Record, project: Path) -> Record:
    """A leader whose project is a folder of ours, with its paths as they are called in ours."""
    if leader.project == project or not leader.copy:
        return leader
    prefix, steps = str(leader.project.relative_to(project)), []

    def beneath(snapshot: str) -> str:
        return Snapshot(contents).edited({prefix: Version(FOLDER, snapshot)}).id

    with project_contents(home, leader.project) as theirs:
        for step in leader.steps:
            contents.borrow(theirs, step.needs(theirs))
            ignored = tuple(f"{prefix}/{path}" for path in step.ignored)
            steps.append(ChangeSet(beneath(step.before), beneath(step.after), ignored))
    return replace(leader, changes=ChangeSet(), copy=CopyRecord(leader.copy.base, tuple(steps), ""))


def _combine(contents: Contents, record: Record, kept: CopyRecord, leaders: Sequence[Record]) -> None:
    """Sets the record's start: each step that it lacks is merged in, in the order in which they were made.

    Git's folders cannot be merged, so they are those of the first of these jobs that moved a ref.
    """
    base = kept.base.snapshot
    start, steps, layers = Snapshot(contents, base), dict[tuple[str, str], ChangeSet](), dict[str, str]()
    ends, git = [], ""
    for source in (record, *leaders):
        assert source.copy
        missing = {key: step for step in source.steps if (key := (step.before, step.after)) not in steps}
        has_our_base = source.changes.before == base
        if has_our_base and not steps:
            start = Snapshot(contents, source.changes.after)
        else:
            for step in missing.values():
                start = _replayed(step, start)
        steps |= missing
        ends += [source.changes.after] * bool(missing and has_our_base)
        if source is record and kept.exported and not has_our_base:
            kept.exported = start.id
        gives_git = has_our_base and source.copy.git and not git
        git = source.copy.git if gives_git else git
        for path, layer in source.copy.layers.items():
            if gives_git or not in_git_folder(path):
                layers[path] = stacked(Snapshot(contents, layers.get(path, "")), Snapshot(contents, layer)).id
    ignored, now = tuple(sorted({path for step in steps.values() for path in step.ignored})), time.time_ns()
    # One job's build output can be newer than another's edit, and would pass for up to date.
    for end in ends:
        unseen = ChangeSet(end, start.id, ignored).sources(contents).items()
        files = {path: each.after for path, each in unseen if each.after and is_file(each.after)}
        start = start.edited({path: entry._replace(mtime_ns=now) for path, entry in files.items()})
    kept.inherited, kept.start, kept.layers, kept.git = tuple(steps.values()), start.id, layers, git
    record.changes = ChangeSet(base, start.id, ignored)


def _replayed(step: ChangeSet, onto: Snapshot) -> Snapshot:
    """Where ignored files clash, the step wins."""
    changes = step.paths(onto.contents)
    onto = onto.edited({p: each.after for p, each in changes.items() if each.ignored})
    writes, conflicts = plan([{p: each for p, each in changes.items() if not each.ignored}], onto)
    if conflicts:
        remedy = "make one of them follow the other, or change different lines"
        raise conflict_error(conflicts, "the changes that this job starts from", remedy)
    return onto.edited(writes)


def save(home: Home, folder: Path, most_spare_bytes: int) -> Record | None:
    """Records the changes, exports them and gives the copy up. If that fails, the copy stays as it is."""
    root = JobFolder(folder).work
    # Any server may save what a dead one left.
    with locked(folder):
        if not (record := load_record(folder)) or not (kept := record.copy):
            return None
        if kept.on_disk:
            with project_contents(home, record.project) as contents:
                copy = Copy(contents, root, kept.on_disk)
                found = copy.scan()
                warnings = _record_git(folder, record, kept, found)
                _record_changes(record, kept, copy, found)
                record.summary = summarised(folder, record, contents, warnings)
                # Before the branch, so that the work can be applied even if that fails.
                record.store(folder, contents)
                _export(folder, record, kept, contents)
                try:
                    copy.check_out(found, base := Snapshot(contents, kept.base.snapshot), copy.touched)
                    give_spare(copy, base, kept.base.size)
                except OSError:
                    remove_tree(root)
            trim_spares(home, most_spare_bytes)
        remove_tree(root)
        remove_tree(folder / "layers")
    return record


def _record_git(folder: Path, record: Record, kept: CopyRecord, found: Snapshot) -> list[str]:
    """Records the layers, and the commits among them. Returns the warnings."""
    contents, base, warnings = found.contents, kept.base, []
    for path in base.shared:
        if (layer := layer_of(folder, record.project, path)).is_dir():
            unread = is_rebuilt(path, lambda each: os.path.lexists(record.project / each))
            is_empty = os.access(layer, os.R_OK) and not os.listdir(layer)
            kept.layers[path] = "" if is_empty else Layer(contents, layer, unread=unread).scan().id
    moved_a_ref = False
    for holder, checkout in base.checkouts.items():
        if git_folder := git_folder_of(base, checkout):
            try:
                history = read_history(
                    checkout, git_folder, Snapshot(contents, base.snapshot), found, kept.layers
                )
            except MurError as error:
                history, moved_a_ref = None, True
                what = f"the job's commits in {git_folder} cannot be read: {error.what}"
                warnings.append(
                    warning("W-GIT-001", what, "its files are kept; resume it to mend its git folder")
                )
            if history:
                kept.histories[holder], moved_a_ref = history, True
    if moved_a_ref:
        kept.git = Snapshot(contents).edited({path: found.at(path) for path in _git_folders(base, found)}).id
    else:
        kept.git, kept.layers = (
            "",
            {path: each for path, each in kept.layers.items() if not in_git_folder(path)},
        )
    return warnings


def _record_changes(record: Record, kept: CopyRecord, copy: Copy, found: Snapshot) -> None:
    contents, base = copy.contents, kept.base
    start, given = Snapshot(contents, kept.start), as_copied(copy, kept, record.project)
    # What was relocated is no change, nor is a narrower sparse checkout, or the job's own git folder.
    as_given = [path for path in base.relocated if found.at(path) == given.at(path)]
    if found.at(".git/info/sparse-checkout") != Snapshot(contents, base.snapshot).at(
        ".git/info/sparse-checkout"
    ):
        as_given += [
            path for path, tag in _index(base, "", copy, found).items() if tag == "S" and not found.at(path)
        ]
    after = found.edited({path: start.at(path) for path in (*as_given, *_git_folders(base, found))}).id
    changed = ChangeSet(start.id, after).paths(contents) | ChangeSet(base.snapshot, after).paths(contents)
    record.changes = ChangeSet(base.snapshot, after, _ignored(record, base, copy, found, changed))


def _index(base: Base, holder: str, copy: Copy, found: Snapshot) -> dict[str, str]:
    """The paths in the job's index, each with the tag that `git ls-files -t` gives it."""
    checkout = base.checkouts[holder]
    if not (path := git_folder_of(base, checkout)):
        return {}
    with with_jobs_index(checkout, Path(copy.root), copy.contents, found.at(path)) as git:
        return {
            joined(holder, line[2:]): line[0]
            for line in git.fields("ls-files", "-t", "-z", accept=range(256))
        }


def summarised(folder: Path, record: Record, contents: Contents, warnings: Sequence[str] = ()) -> Changes:
    """Writes the diff, too."""
    kept = record.copy
    assert kept
    number, changes = record.summary.number, Applicable(record, kept, contents)
    diffstat = write_diff(record.changes.sources(contents), contents, diff := diff_file(folder, number))
    JobFolder(folder).diff.parent.mkdir(exist_ok=True)
    with replacing(JobFolder(folder).diff) as draft:
        os.link(diff, draft)
    notes = changes.notes()
    for holder, history in kept.histories.items():
        if refs := history.other_refs() if kept.branch else history.refs:
            how = "are" if kept.branch else "will be, once it is applied,"
            notes.append(
                f"the job's {few(sorted(refs))} {how} under {kept.refs_at}/ in {holder or 'your repository'}"
            )
    ignored, warnings = _ignored_summary(record, kept, contents), (*kept.base.warnings, *warnings)
    summary = Changes(number, record.summary.branch, diffstat, ignored, warnings, notes=tuple(notes))
    summary = described(summary, changes.brought, record.project, "unapplied")
    # Commits and edits to ignored files are work too, though no path shows them.
    is_work = (kept.histories and not kept.branch) or changes.has_edits_left
    state = record.summary.state if record.merges else summary.state or ("unapplied" if is_work else None)
    return replace(summary, state=state)


def _export(folder: Path, record: Record, kept: CopyRecord, contents: Contents) -> None:
    if kept.branch:
        exporter = Exporter(record, kept, JobFolder(folder).work, contents)
        branch, kept.exported = exporter.export(), record.changes.after
        record.summary = replace(
            record.summary, branch=branch, warnings=(*record.summary.warnings, *exporter.warnings)
        )
    kept.on_disk = ""
    record.store(folder, contents)


def _ignored(
    record: Record, base: Base, copy: Copy, found: Snapshot, changed: dict[str, Change]
) -> tuple[str, ...]:
    """A path that the project had stays as it was. A new one goes by the ignore files that the job left."""
    given = Snapshot(copy.contents, base.snapshot)
    # With the shared folders, the submodules that the user has not checked out.
    modules = {joined(path, each) for path, holder in base.checkouts.items() for each in holder.submodules}
    apart = {*base.shared, *(modules - base.checkouts.keys())}
    was_ignored, inherited = set(base.ignored), set(record.changes.ignored)
    ignored, new, unclear = set(), {path for path in changed if not given.at(path)}, defaultdict(list)
    for path, change in changed.items():
        if in_git_folder(path) or any(folder in apart for folder in parents(path)):
            ignored.add(path)
        elif path in new and change.after:
            holder = checkout_around(path, base.checkouts)
            unclear[holder].append(within(holder, path))
        elif is_among(path, inherited if path in new else was_ignored):
            ignored.add(path)
    for holder, paths in unclear.items():
        with base.checkouts[holder].git_on(Path(copy.root, holder), copy.contents.folder) as git:
            ignored.update(joined(holder, path) for path in git.ignored_among(paths))
    # What was added with `git add -f`, by this job or by one that it follows, is not.
    for holder in {checkout_around(path, base.checkouts) for path in ignored if not cache_around(path)}:
        ignored -= _index(base, holder, copy, found).keys() - apart
    ignored -= record.changes.sources(copy.contents).keys()
    # A new folder is ignored if all in it is, and no folder is if anything in it is not.
    holds_ignored, holds_source = set[str](), set[str]()
    for path in sorted(changed, reverse=True):
        if path in holds_source:
            ignored.discard(path)
        elif path in holds_ignored and path in new:
            ignored.add(path)
        (holds_ignored if path in ignored else holds_source).add(path.rpartition("/")[0])
    return tuple(sorted(path for path in ignored if path.rpartition("/")[0] not in ignored))


def _ignored_summary(record: Record, kept: CopyRecord, contents: Contents) -> str | None:
    """The outermost ignored paths that were written in, less the caches that nearly every job writes."""
    ignored = {*kept.base.ignored, *record.changes.ignored}
    names = {f"{path}/" for path, layer in kept.layers.items() if layer and not in_git_folder(path)}
    for path, change in record.changes.paths(contents).items():
        if change.ignored and change.after and not is_folder(change.after):
            folders = [parent for parent in parents(path) if parent in ignored]
            names.add(f"{folders[-1]}/" if folders else path)
    return few(sorted(name for name in names if not cache_around(name))) or None
