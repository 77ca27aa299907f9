"""An isolated workspace from start to end: its copy is filled, shown to the job, recorded and given up."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError
from mur_mcp.files import locked
from mur_mcp.records.folder import JobFolder, remove_tree
from mur_mcp.workspace.base import base_file, shared_base
from mur_mcp.workspace.branch import Exporter, checkout_around
from mur_mcp.workspace.changes import Change, Changes, ChangeSet, Record, hold, load_record, write_diff
from mur_mcp.workspace.copy import Copy, Layer, give_spare, new_copy, stacked, take_spare, trim_spares
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.merge import conflict_error, plan
from mur_mcp.workspace.snapshot import (
    FOLDER,
    Entry,
    Snapshot,
    in_git_folder,
    is_among,
    is_file,
    is_folder,
    joined,
    parents,
    within,
)
from mur_mcp.workspace.store import Contents, project_contents, short_hash

_NAMED_IGNORED = 6


def layer_of(folder: Path, project: Path, shared: str) -> Path:
    """Takes the writes to a shared folder while the job runs."""
    return folder / "layers" / short_hash(project / shared) / "upper"


def begin(
    home: Home, folder: Path, cwd: Path, key: str, branch: str, follows: Sequence[Path], can_remap: bool
) -> Record:
    """Stores the record of a new attempt. It takes a snapshot, unless there is one to start from."""
    earlier = load_record(folder)
    known = _records_around(cwd, (folder, *follows))
    if known:
        repository = known[0].base.checkouts[""].repository
    else:
        repository = Repository.around(cwd) if branch else Repository.for_copy(cwd)
    project = repository.top
    # A copy at the project's path would hide either of these.
    hidden = (home.root, Path.home().resolve())
    remapped = can_remap and not any(each.is_relative_to(project) for each in hidden)
    with project_contents(home, project) as contents:
        absorb_bundle(contents, folder)
        usable = (
            each.base
            for each in known
            if each.base.remapped == remapped
            and base_file(contents, each.base.name).exists()
            and (each.base.checkouts[""].commit or not branch)
        )
        if not (base := next(usable, None)):
            base = shared_base(contents, home, repository, key, folder, bool(branch), remapped)
        if earlier:
            summary = replace(earlier.summary, number=earlier.summary.number + 1)
            record = replace(earlier, base=base, summary=summary, applies=[], journal=None)
        else:
            unchanged = ChangeSet(base.snapshot, base.snapshot)
            record = Record(project, cwd, base, Changes(1), unchanged, start=base.snapshot, branch=branch)
        record.store(folder, contents)
    return record


def _records_around(cwd: Path, folders: Sequence[Path]) -> list[Record]:
    return [each for each in map(load_record, folders) if each and cwd.is_relative_to(each.project)]


def absorb_bundle(contents: Contents, folder: Path) -> None:
    """Takes in the contents that came with a record from another machine."""
    if (folder / "changes/bundle").exists():
        with closing(Contents(folder / "changes/bundle")) as bundle:
            contents.borrow(bundle, bundle.names())
        hold(contents, folder)


def fill(home: Home, folder: Path, record: Record, follows: Sequence[Path]) -> None:
    """The copy holds the base, with the changes of earlier attempts and of the jobs that this one follows."""
    base, root = record.base, JobFolder(folder).work
    leaders = [e for e in _records_around(record.cwd, follows) if e.project.is_relative_to(record.project)]
    with project_contents(home, record.project) as contents, locked(folder):
        _combine(contents, record, [_moved(home, contents, each, record.project) for each in leaders])
        remove_tree(root)
        tree, held = take_spare(contents, root)
        wanted = as_copied(Copy(contents, root, tree), record)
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
            if written := record.layers.get(path):
                Layer(contents, layer, "").check_out(Snapshot(contents), Snapshot(contents, written))
        work = root / record.cwd.relative_to(record.project)
        if work.resolve() != work:
            what = f"in the job's copy, cwd {record.cwd} is a link"
            raise MurError("E-ARG-004", what, "pass a folder of the sources")
        work.mkdir(parents=True, exist_ok=True)
        record.open_copy = tree
        record.store(folder, contents)


def as_copied(copy: Copy, record: Record) -> Snapshot:
    """What the copy is given: the start, with what names the project's path made to name the copy's."""
    start, base = Snapshot(copy.contents, record.start), Snapshot(copy.contents, record.base.snapshot)
    unchanged = [path for path in record.base.relocated if start.at(path) == base.at(path)]
    return copy.relocated(start, unchanged, record.project) if unchanged else start


def _moved(home: Home, contents: Contents, leader: Record, project: Path) -> Record:
    """A leader whose project is a folder of ours, with its paths as they are called in ours."""
    if leader.project == project:
        return leader
    prefix, steps = str(leader.project.relative_to(project)), []
    with project_contents(home, leader.project) as theirs:
        for step in leader.steps:
            contents.borrow(theirs, step.needs(theirs))
            before, after = (
                Snapshot(contents).edited({prefix: Entry(FOLDER, each)}).id
                for each in (step.before, step.after)
            )
            steps.append(ChangeSet(before, after, tuple(f"{prefix}/{path}" for path in step.ignored)))
    return replace(leader, changes=ChangeSet(), inherited=tuple(steps), start="", layers={})


def _combine(contents: Contents, record: Record, leaders: Sequence[Record]) -> None:
    """Sets the record's start: each step that it lacks is merged in, in the order in which they were made."""
    base = record.base.snapshot
    start, steps, layers = Snapshot(contents, base), list[ChangeSet](), dict[str, str]()
    ends, ignored = [], set[str]()
    for source in (record, *leaders):
        missing = [
            step
            for step in source.steps
            if all((step.before, step.after) != (s.before, s.after) for s in steps)
        ]
        if start.id == base == source.changes.before and not steps:
            start = Snapshot(contents, source.changes.after)
        else:
            for step in missing:
                start = _replayed(step, start)
        steps += missing
        ignored.update(path for step in missing for path in step.ignored)
        if missing and source.changes.before == base:
            ends.append(source.changes.after)
        if source is record and record.exported and record.changes.before != base:
            record.exported = start.id
        for path, layer in source.layers.items():
            layers[path] = stacked(Snapshot(contents, layers.get(path, "")), Snapshot(contents, layer)).id
    # One job's build output can be newer than another's edit, and would pass for up to date.
    now, left_out = time.time_ns(), tuple(sorted(ignored))
    for end in ends:
        unseen = ChangeSet(end, start.id, left_out).sources(contents).items()
        files = {path: each.after for path, each in unseen if each.after and is_file(each.after)}
        start = start.edited({path: entry._replace(mtime_ns=now) for path, entry in files.items()})
    record.inherited, record.start, record.layers = tuple(steps), start.id, layers
    record.changes = ChangeSet(base, start.id, left_out)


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
        if not (record := load_record(folder)):
            return None
        if record.open_copy:
            with project_contents(home, record.project) as contents:
                copy = Copy(contents, root, record.open_copy)
                found = copy.scan()
                _record_changes(folder, record, copy, found)
                _export(folder, record, contents)
                try:
                    copy.check_out(found, base := Snapshot(contents, record.base.snapshot), copy.touched)
                    give_spare(copy, base, record.base.size)
                except OSError:
                    remove_tree(root)
            trim_spares(home, most_spare_bytes)
        remove_tree(root)
        remove_tree(folder / "layers")
    return record


def _record_changes(folder: Path, record: Record, copy: Copy, found: Snapshot) -> None:
    contents, base = copy.contents, record.base
    start, given = Snapshot(contents, record.start), as_copied(copy, record)
    # What was relocated is no change, nor is a narrower sparse checkout, or the job's own git folder.
    as_given = [path for path in base.relocated if found.at(path) == given.at(path)]
    as_given += [path for path in _left_out_by_git(record, copy) if not found.at(path)]
    repositories = (path for path, checkout in base.checkouts.items() if checkout.repository.exists)
    as_given += [joined(path, ".git") for path in repositories if not path or is_folder(found.at(path))]
    after = found.edited({path: start.at(path) for path in as_given}).id
    changed = ChangeSet(start.id, after).paths(contents) | ChangeSet(base.snapshot, after).paths(contents)
    record.changes = ChangeSet(base.snapshot, after, _ignored(record, copy, changed))
    for path in base.shared:
        if (layer := layer_of(folder, record.project, path)).is_dir() and not in_git_folder(path):
            record.layers[path] = Layer(contents, layer, "").scan().id
    record.store(folder, contents)


def _export(folder: Path, record: Record, contents: Contents) -> None:
    diffstat = write_diff(record.changes.sources(contents), contents, JobFolder(folder).diff)
    exporter = Exporter(record, JobFolder(folder).work, contents)
    branch = exporter.export() if record.branch else None
    warnings = (*record.base.warnings, *exporter.warnings)
    ignored = _ignored_summary(record, contents)
    record.summary = Changes(record.summary.number, branch, diffstat, ignored, warnings)
    record.open_copy, record.exported = "", record.changes.after if record.branch else ""
    record.store(folder, contents)


def _left_out_by_git(record: Record, copy: Copy) -> set[str]:
    if not {".git/info/sparse-checkout", ".git/index"} <= set(copy.touched):
        return set()
    with record.base.checkouts[""].git_on(root := Path(copy.root), copy.contents.folder) as git:
        jobs_index = Git(root, {**git.env, "GIT_INDEX_FILE": str(root / ".git/index")})
        return {line[2:] for line in jobs_index.fields("ls-files", "-t", "-z") if line[0] == "S"}


def _ignored(record: Record, copy: Copy, changed: dict[str, Change]) -> tuple[str, ...]:
    """A path that the project had stays as it was. A new one goes by the ignore files that the job left."""
    base, given = record.base, Snapshot(copy.contents, record.base.snapshot)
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
    # A new folder is ignored if all in it is, and no folder is if anything in it is not.
    holds_ignored, holds_source = set[str](), set[str]()
    for path in sorted(changed, reverse=True):
        if path in holds_source:
            ignored.discard(path)
        elif path in holds_ignored and path in new:
            ignored.add(path)
        (holds_ignored if path in ignored else holds_source).add(path.rpartition("/")[0])
    return tuple(sorted(path for path in ignored if path.rpartition("/")[0] not in ignored))


def _ignored_summary(record: Record, contents: Contents) -> str | None:
    """The outermost ignored paths that were written in."""
    ignored = {*record.base.ignored, *record.changes.ignored}
    names = {f"{path}/" for path, layer in record.layers.items() if layer}
    for path, change in record.changes.paths(contents).items():
        if change.ignored and change.after and not is_folder(change.after):
            folders = [parent for parent in parents(path) if parent in ignored]
            names.add(f"{folders[-1]}/" if folders else path)
    return _few(sorted(names, key=lambda name: (name.endswith("__pycache__/"), name))) or None


def _few(names: Sequence[str]) -> str:
    shown = [name[:60] if name.isprintable() else ascii(name[:60]) for name in names[:_NAMED_IGNORED]]
    return ", ".join(shown) + (
        f" and {len(names) - _NAMED_IGNORED} more" if len(names) > _NAMED_IGNORED else ""
    )
