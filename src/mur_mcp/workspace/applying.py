"""Apply and undo: one three-way merge into the user's folder, in two directions.

All is planned first, so a conflict changes nothing. Each record says "half done" from before the first write
until after the last, and the merge that comes after a kill clears up, then finishes or reverses the rest.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, Refusal, nearest, quoted
from mur_mcp.event_loop import in_own_thread
from mur_mcp.files import Opener, is_closed, locked
from mur_mcp.workspace import guard, history
from mur_mcp.workspace.applicable import Applicable, successors, uncommitted_work_lost, with_steps
from mur_mcp.workspace.changes import (
    Change,
    ChangeSet,
    Merged,
    Record,
    State,
    cache_around,
    few,
    later_warning,
    load_kept,
    named,
    runs_later,
    store_kept,
)
from mur_mcp.workspace.isolated import absorb_bundle
from mur_mcp.workspace.kept import KeptChanges
from mur_mcp.workspace.merge import conflict_error, plan
from mur_mcp.workspace.snapshot import Snapshot, Writes, is_among, is_folder, parents, same
from mur_mcp.workspace.store import Contents, explained, project_contents
from mur_mcp.workspace.users_folder import Journal, UsersFolder
from mur_mcp.workspace.workspace import WorkspaceMachine


@dataclass(frozen=True)
class Applied:
    """What an apply or an undo did to the user's folder."""

    # Written or removed.
    files: tuple[str, ...]
    # How many were as they should be already.
    unchanged: int
    warnings: tuple[str, ...]


async def apply(
    machine: WorkspaceMachine,
    sets: Sequence[KeptChanges],
    paths: Sequence[str] | None = None,
    approved: bool = False,
) -> Applied:
    """`sets` are oldest first. Files that can run unconfined later are refused unless `approved`."""
    with explained("the changes cannot be applied", "nothing was changed; mend that, and apply again"):
        return await in_own_thread(_merge, machine.home, sets, paths, False, approved)


async def undo(
    machine: WorkspaceMachine, sets: Sequence[KeptChanges], paths: Sequence[str] | None = None
) -> Applied:
    """Takes back what jobs changed in place, or what was applied of a copy's changes."""
    with explained("the changes cannot be undone", "nothing was changed; mend that, and undo again"):
        return await in_own_thread(_merge, machine.home, sets, paths, True, True)


async def needs_approval(
    machine: WorkspaceMachine, sets: Sequence[KeptChanges], paths: Sequence[str] | None = None
) -> tuple[str, ...]:
    """What this apply would write that can run unconfined later. A conflict is raised as by the apply."""

    def look() -> tuple[str, ...]:
        with _opened(machine.home, sets, paths, is_undo=False) as merges:
            return tuple(path for merge in merges for path in merge.risky(merge.planned()))

    with explained("the changes cannot be applied", "nothing was changed; mend that, and apply again"):
        return await in_own_thread(look)


def _merge(
    home: Home, sets: Sequence[KeptChanges], paths: Sequence[str] | None, is_undo: bool, approved: bool
) -> Applied:
    with _opened(home, sets, paths, is_undo=is_undo) as merges:
        plans = [merge.planned() for merge in merges]
        risks = [() if is_undo else merge.risky(writes) for merge, writes in zip(merges, plans, strict=True)]
        if not approved and any(risks):
            what = f"{few([path for risky in risks for path in risky])} can run unconfined later"
            raise Refusal(what, "a person must approve that apply")
        done = list(map(_Merge.carry_out, merges, plans, risks))
    if len(done) == 1:
        return done[0]
    files = (
        str(merge.project / path) for merge, each in zip(merges, done, strict=True) for path in each.files
    )
    return Applied(
        tuple(files), sum(e.unchanged for e in done), tuple(text for e in done for text in e.warnings)
    )


@contextmanager
def _opened(
    home: Home, sets: Sequence[KeptChanges], paths: Sequence[str] | None, *, is_undo: bool
) -> Iterator[list["_Merge"]]:
    """A merge for each project that the sets change."""
    by_project = defaultdict(list)
    for kept in {(kept.folder, kept.summary().number): kept for kept in sets}.values():
        by_project[kept.project].append(kept)
    if len(by_project) > 1 and (paths or any(a in b.parents for a in by_project for b in by_project)):
        raise MurError("E-ARG-001", "those changes are to several projects", "pass job")
    with ExitStack() as held:
        merges = []
        for project, kept_here in sorted(by_project.items()):
            if not project.is_dir() or project.resolve() != project:
                raise MurError(
                    "E-ARG-004", f"{project} is gone, or now leads elsewhere", "put the folder back"
                )
            contents = held.enter_context(project_contents(home, project))
            held.enter_context(locked(contents.folder.with_suffix(".merge")))
            contents.make_durable()
            for folder in sorted({kept.folder for kept in kept_here}):
                held.enter_context(locked(folder))
                absorb_bundle(contents, folder)
            records = [(kept.folder, kept.record()) for kept in kept_here]
            if any(record.watch for _, record in records):
                what = "those changes are still being recorded, since a job that shares them is at work"
                raise MurError("E-ARG-006", what, "wait for the run to end, or cancel it first")
            opener = held.enter_context(Opener(project))
            for path in (path for _, record in records for path in record.closed):
                opener.open(os.path.normpath(project / path))
            merges.append(_Merge(home, contents, records, paths, is_undo, opener))
        yield merges


class _Merge:
    """One apply or undo, under the project's lock."""

    def __init__(
        self,
        home: Home,
        contents: Contents,
        records: list[tuple[Path, Record]],
        paths: Sequence[str] | None,
        is_undo: bool,
        opener: Opener,
    ) -> None:
        self._home, self._contents, self._records, self._is_undo = home, contents, records, is_undo
        self.project = records[0][1].project
        self._folder = UsersFolder(self.project, contents, opener)
        self._journal = contents.folder / "journal.json"
        self._chosen = None if paths is None else {self._in_project(path) for path in paths}
        self._warnings: list[str] = []
        self._sets: list[dict[str, Change]] = []
        self._offered: set[str] = set()
        self._held_back: guard.HeldBack = {}
        if self._journal.exists():
            UsersFolder(self.project, contents, opener).clear_up_after(load_kept(self._journal, Journal))
            self._journal.unlink()

    def _in_project(self, path: str) -> str:
        if not path or "\0" in path:
            raise MurError("E-ARG-001", f"{quoted(path)} in paths is not a path", "name files of the diff")
        return os.path.relpath(self.project / path, self.project)

    def _is_chosen(self, path: str) -> bool:
        return self._chosen is None or "." in self._chosen or is_among(path, self._chosen)

    def planned(self) -> Writes:
        self._gather_undo() if self._is_undo else self._gather_apply()
        if unknown := sorted((self._chosen or set()) - self._offered - {"."}):
            what = (
                f"{quoted(unknown[0], 200)} is not among those changes, whose paths start at {self.project}"
            )
            raise MurError("E-ARG-002", what, nearest(unknown[0], sorted(self._offered)[:2000]))
        writes, conflicts = plan(self._sets, self._folder)
        # A cache is rewritten all the time, and is not worth a conflict.
        if caches := set(filter(None, map(cache_around, conflicts))):
            self._sets = [{p: c for p, c in each.items() if not is_among(p, caches)} for each in self._sets]
            writes, conflicts = plan(self._sets, self._folder)
        if conflicts := conflicts | self._folder.taken_in_another_case(writes):
            remedy = "nothing was changed; pass paths to leave them out, or set your own edits to them aside"
            what = "the undo" if self._is_undo else "the job's changes"
            raise conflict_error(conflicts, f"{what} and {self.project}", remedy)
        if not self._is_undo:
            self._require_users_work_kept(writes)
        return writes

    def _add(self, record: Record, changes: dict[str, Change]) -> None:
        """A path that is as the last merge in this direction left it is done, and is not merged twice."""
        self._offer(changes)
        last = record.merges[-1] if record.merges and record.merges[-1].is_undo == self._is_undo else None
        done = last.effect.paths(self._contents) if last else {}
        chosen = {path: change for path, change in changes.items() if self._is_chosen(path)}
        for path in chosen.keys() & done.keys():
            if same(self._folder.at(path), left := done[path].after):
                chosen[path] = Change(done[path].before, left)
        self._sets.append(chosen)

    def _offer(self, paths: "dict[str, Change] | guard.HeldBack") -> None:
        if self._chosen:
            self._offered.update(each for path in paths for each in (path, *parents(path)))

    def _gather_undo(self) -> None:
        steps = []
        for _, record in self._records:
            if record.copy:
                steps += [(each.at_ns, record, each.effect) for each in record.merges if not each.is_undo]
            else:
                steps.append((len(steps), record, record.changes))
                self._warnings += record.summary.notes
        if not steps:
            raise MurError(
                "E-ARG-006", "those changes are not applied, so there is nothing to undo", "see their state"
            )
        for _, record, changes in sorted(steps, key=lambda step: step[0], reverse=True):
            paths = changes.sources(self._contents) if record.copy else changes.paths(self._contents)
            self._add(record, {path: change.reversed() for path, change in paths.items()})
        noted = " ".join(self._warnings)
        if unkept := sorted(
            {path for _, record in self._records for path in record.unkept if path not in noted}
        ):
            self._warnings.append(f"what is in {few(unkept)} is not recorded, so undo left it as it is")

    def _to_redo(self, record: Record) -> dict[str, Change]:
        """What the user had taken back by hand before an undo stays so, unless it is named."""
        changes = record.changes.paths(self._contents)
        if not (undos := [each.effect for each in record.merges if each.is_undo]):
            return changes
        undone = {path: each for effect in undos for path, each in effect.paths(self._contents).items()}
        changes = {p: each for p, each in changes.items() if p in undone or is_among(p, self._chosen or ())}
        # The folders that an undo had to make for them go again.
        above = {parent for path in changes for parent in parents(path)} & undone.keys()
        return {path: undone[path].reversed() for path in above if not undone[path].before} | changes

    def _gather_apply(self) -> None:
        for _, record in self._records:
            if not record.copy:
                self._add(record, self._to_redo(record))
                held = {os.path.relpath(path, self.project): each for path, each in record.held_back.items()}
                self._offer(held)
                named_now = (path for path in held if is_among(path, self._chosen or ()))
                self._held_back |= {os.path.normpath(self.project / path): held[path] for path in named_now}
                continue
            changes = Applicable(record, record.copy, self._contents)
            self._offer(changes.left)
            asked = {path: each for path, each in changes.left.items() if is_among(path, self._chosen or ())}
            brought, left = (
                with_steps(record, changes.brought, self._contents) | asked,
                set(changes.left_names),
            )
            replacements = successors(brought)
            for path, change in changes.brought.items():
                if (
                    change.ignored
                    and (ours := self._folder.at(path))
                    and not is_among(path, self._chosen or ())
                ):
                    if same(ours, change.after) or (is_folder(ours) and is_folder(change.after)):
                        brought[path] = change._replace(after=ours)
                    # Without its successor, the deletion of a file must not go ahead either.
                    elif path not in replacements:
                        del brought[path]
                        left.add(path)
            blocked = {path for path in left if path in changes.brought}
            self._add(
                record, {p: each for p, each in brought.items() if not (blocked and is_among(p, blocked))}
            )
            if names := sorted(name for name in left if not is_among(name.rstrip("/"), self._chosen or ())):
                names.sort(key=lambda name: bool(cache_around(name)))
                self._warnings.append(
                    f"these ignored files were not applied; name one in paths to have it: {few(names)}"
                )
            self._warnings += changes.notes() if brought else (*changes.notes(), *record.summary.warnings)

    def _require_users_work_kept(self, writes: Writes) -> None:
        if self._chosen and "." in self._chosen:
            return
        for (_, record), changes in zip(self._records, self._sets, strict=True):
            unnamed = writes.keys() - (self._chosen or set())
            if record.copy and (lost := uncommitted_work_lost(record, changes, unnamed, self._contents)):
                between = (
                    "your uncommitted work and a job that dropped it, as `git stash` or `git clean` would"
                )
                remedy = (
                    'nothing was changed; pass paths to leave them out, or paths ["."] to drop that work too'
                )
                raise conflict_error(lost, between, remedy)

    def risky(self, writes: Writes) -> tuple[str, ...]:
        written = [path for path, entry in writes.items() if entry and not is_folder(entry)]
        held = (os.path.relpath(path, self.project) for path in self._held_back)
        return (*runs_later(self.project, written), *held)

    def carry_out(self, writes: Writes, risky: Sequence[str]) -> Applied:
        approved, journal = (
            guard.approved_versions(self._home, self._held_back),
            self._folder.journal_for(writes),
        )
        for _, record in self._records:
            self._publish(record)
        as_they_were = [replace(record, merges=list(record.merges)) for _, record in self._records]
        merged = Merged(journal.effect, time.time_ns(), self._is_undo)
        closing = [path for path, entry in writes.items() if entry and is_closed(entry.mode)]
        try:
            for folder, record in self._records if writes else ():
                record.merges.append(merged)
                record.closed = tuple(sorted({*record.closed, *closing}))
                record.summary = replace(record.summary, state=record.summary.state and "half done")
                record.store(folder, self._contents, durable=True)
            if writes:
                self._folder.carry_out(
                    writes, journal, lambda: store_kept(self._journal, journal, durable=True)
                )
        except BaseException:
            with suppress(OSError):
                for (folder, _), record in zip(self._records, as_they_were, strict=True):
                    record.write(folder)
            raise
        self._journal.unlink(missing_ok=True)
        if approved:
            guard.let_through(self._home, approved)
        for (folder, record), earlier in zip(self._records, as_they_were, strict=True):
            self._conclude(record, earlier.summary.state)
            record.store(folder, self._contents)
        changed = [
            path for path in sorted(writes) if Change(self._folder.at(path), writes[path]).is_to_a_file
        ]
        wanted = {path for changes in self._sets for path, each in changes.items() if each.is_to_a_file}
        shown = [path for path in changed if not cache_around(path)]
        shown += [os.path.relpath(path, self.project) for path in approved]
        flag = [later_warning(risky, f"came into {self.project} from a job")] if risky else []
        unchanged = sum(not cache_around(path) for path in wanted - set(changed))
        return Applied(tuple(shown), unchanged, (*flag, *dict.fromkeys(self._warnings)))

    def _publish(self, record: Record) -> None:
        """A job's commits would otherwise go with its run. `worktree` put them there when it was saved."""
        if (copy := record.copy) and not self._is_undo and not copy.branch:
            for holder, each in copy.histories.items():
                history.unpack(each, copy.base.checkouts[holder], self._contents)
                history.publish(each.refs, copy.base.checkouts[holder], copy.refs_at)
                self._warnings.append(
                    f"the job's commits are now under {copy.refs_at}/: {few(sorted(each.refs))}"
                )

    def _conclude(self, record: Record, was: State | None) -> None:
        """Sets the state, which says how much of the record is in the folder now."""
        state: State = "undone" if self._is_undo else "applied"
        if self._chosen is not None and "." not in self._chosen:
            changes = (
                Applicable(record, record.copy, self._contents).brought
                if record.copy
                else record.changes.sources(self._contents)
            )
            every = set(named(changes))
            applied = every if was == "applied" else set(record.applied_paths)
            chosen = set(filter(self._is_chosen, every))
            applied = applied - chosen if self._is_undo else applied | chosen
            record.applied_paths = sorted(applied)
            if was == "half done" or not chosen:
                state = was or state
            elif applied and applied != every:
                state = "partly applied"
        else:
            record.applied_paths = []
        if self._is_undo and was == "unapplied":
            state = was
        # An undo takes back a copy's apply, and a redo the undo of a job in place.
        if self._is_undo == bool(record.copy):
            record.merges = [
                replace(each, effect=self._still_in_force(each)) if each.is_undo != self._is_undo else each
                for each in record.merges
            ]
        record.summary = replace(record.summary, state=was and state)

    def _still_in_force(self, merged: Merged) -> ChangeSet:
        """What is left of a merge once the chosen paths are taken back."""
        effect = merged.effect
        undone = {
            path: each.before for path, each in effect.paths(self._contents).items() if self._is_chosen(path)
        }
        return replace(effect, after=Snapshot(self._contents, effect.after).edited(undone).id)
