"""The files that a job made: opening one, and applying, undoing or discarding its changes."""

import shlex
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import BinaryIO, cast

import anyio

from mur_mcp.config.catalog import Catalog
from mur_mcp.config.cwd import require_allowed
from mur_mcp.errors import MurError, Refusal
from mur_mcp.files import real
from mur_mcp.job.machine import Machine
from mur_mcp.records.text import fitting_items, fitting_warnings, short_line
from mur_mcp.runs.replies.types import AppliedChanges
from mur_mcp.runs.request import Via
from mur_mcp.runs.store import UNFINISHED, JobRecord, RunRecord, Store, job_folder
from mur_mcp.runs.store.records import UNKNOWN, ChangeRecord, shared_tmp
from mur_mcp.runs.upkeep import save_set
from mur_mcp.sandbox.policy import lasting_folder
from mur_mcp.workspace.applying import Applied, apply, needs_approval, undo
from mur_mcp.workspace.changes import few
from mur_mcp.workspace.git import project_of
from mur_mcp.workspace.job_files import open_job_file
from mur_mcp.workspace.kept import collect_copies
from mur_mcp.workspace.store import short_hash


def open_file(store: Store, run: RunRecord, job: JobRecord, name: str) -> Callable[[], BinaryIO]:
    """Returns what opens a file that the job made. That blocks, so call it in a thread."""
    folder = job_folder(run.folder, None if run.fleet else job.job)
    cwd = job.cwd or store.request(run).cwd
    lasting = lasting_folder(store.home.root, project_of(real(cwd)) if cwd else None)
    layers = (folder.tmp_layer, shared_tmp(run.folder), lasting)
    return cast(Callable[[], BinaryIO], partial(open_job_file, store.home, name, folder, layers))


@contextmanager
def _naming(alternatives: str | None) -> Iterator[None]:
    """A conflict with another alternative is mended by undoing that one."""
    try:
        yield
    except MurError as error:
        if alternatives and error.code == "E-GIT-002":
            raise MurError(error.code, error.what, f"nothing was changed; {alternatives}") from None
        raise


class NeedsApproval(Refusal):
    """A model's apply would write files that run unconfined later."""

    def __init__(self, sets: Sequence[ChangeRecord], files: Sequence[str], command: str) -> None:
        what = f"{few(files)} would later run unconfined, so a person must approve; nothing was changed"
        super().__init__(what, f"they read the diff, and run: {command}")
        self.question = (
            f"Apply the changes of run {sets[-1].run_id} to {sets[-1].project}? These files can run "
            f"unconfined later: {', '.join(files)}"
        )
        # An approval holds for these sets and files alone.
        self.key = short_hash(ascii(([each.id for each in sets], files)))


class RunChanges:
    """One caller's apply, undo or discard of a run's change sets.

    It chooses the sets, has the workspace merge them, and keeps the store's word on each true.
    """

    def __init__(
        self,
        store: Store,
        machine: Machine,
        via: Via,
        run: RunRecord,
        job: int | str | None,
        attempt: int | None,
    ) -> None:
        self._store, self._machine, self._via, self._run, self._attempt = store, machine, via, run, attempt
        self._in_place = store.request(run).isolation == "none"
        self._total = sum(store.counts(run.key).values())
        self._is_whole_run = job is None and not (attempt or run.fleet)
        job = 0 if job is None and self._total == 1 else job
        self._job = None if job is None or run.fleet else store.job(run, job)
        self._warnings: list[str] = []

    async def apply(self, catalog: Catalog, paths: Sequence[str] | None, approved: bool) -> AppliedChanges:
        sets = await self._to_apply(catalog, paths)
        kept = [each.kept(self._machine) for each in sets]
        with _naming(mixed := await self._mixed_with(sets[-1])):
            approved = approved or self._via == "cli"
            if not approved and (files := await needs_approval(self._machine, kept, paths)):
                chosen = "".join(f" --path={shlex.quote(path)}" for path in paths or ())
                raise NeedsApproval(sets, files, f"{self._call('apply', self._job, 'cli')}{chosen}")
            applied = await self._merge(sets, apply(self._machine, kept, paths, approved=approved))
        if mixed and applied.files:
            self._warnings.append(f"⚠ the folder now holds a mix that no job tested: {mixed}")
        if not self._in_place and (state := self._ending(sets[0])) != "done":
            how = "its server died" if state in UNFINISHED else f"it is {state}"
            self._warnings.append(f"⚠ these are the changes of work that did not end as done: {how}")
        return self._reply(sets, applied)

    async def undo(self, catalog: Catalog, paths: Sequence[str] | None) -> AppliedChanges:
        sets = await self._chosen("undo", catalog, paths)
        if not self._in_place and not (
            sets := [each for each in sets if each.state not in (None, "unapplied")]
        ):
            raise MurError("E-ARG-006", "those changes were never applied", "there is nothing to undo")
        if self._in_place and (granted := self._store.request(self._run).grants.write):
            self._warnings.append(
                f"what a grant opened is not recorded, so undo left it as it is: {few(granted)}"
            )
        kept = [each.kept(self._machine) for each in sets]
        return self._reply(sets, await self._merge(sets, undo(self._machine, kept, paths)))

    async def discard(self) -> int:
        """Returns the bytes that were kept for them."""
        sets, size = await self._saved_sets("discard"), 0
        if any(each.state == "half done" for each in sets):
            what = "an apply or an undo of those changes was cut short"
            raise MurError("E-ARG-006", what, f"finish or reverse it first: {self._call('undo', self._job)}")
        if not (sets := [each for each in sets if each.state != "applied"]):
            raise MurError(
                "E-ARG-006", "those changes are in the project", f"undo them: {self._call('undo', self._job)}"
            )
        for each in sets:
            size += await each.kept(self._machine).size()
            await each.kept(self._machine).discard()
            await self._store.roster.set_states({each.id: "discarded"})
        await collect_copies(self._machine)
        return size

    async def _to_apply(self, catalog: Catalog, paths: Sequence[str] | None) -> list[ChangeRecord]:
        if not (self._in_place or self._job or self._run.fleet):
            what = f"run {self._run.id} has {self._total} jobs, each with its own changes"
            raise MurError("E-ARG-001", what, "pass job")
        sets = await self._chosen("apply", catalog, paths)
        # A copy's latest attempt holds the earlier ones' changes.
        return sets if self._in_place else sets[-1:]

    async def _saved_sets(self, verb: str) -> list[ChangeRecord]:
        """Oldest first."""
        run, job = self._run, self._job
        is_earlier = job and self._attempt and self._attempt < job.attempt
        if (
            run.live
            and (job is None or job.state in UNFINISHED)
            and not is_earlier
            and not self._only_serves()
        ):
            what = f"{job.label if job else 'the fleet' if run.fleet else 'the run'} is still at work"
            raise MurError("E-ARG-006", what, "wait for it to end, or cancel it first")
        if self._attempt and not (job or run.fleet):
            raise MurError("E-ARG-001", "`attempt` is of one job", "pass job")
        for record in (each for each in self._sets() if each.open):
            if run.live and record.in_place:
                what = (
                    f"{job.label if job else 'a job'} shares its change set with jobs that are still at work"
                )
                raise MurError("E-ARG-006", what, "wait for them to end, or cancel them first")
            try:
                await save_set(self._store, self._machine, run, record)
            except MurError as error:
                if record.in_place:
                    raise
                self._warnings.append(str(error))  # work whose branch cannot be made can still be applied
        if sets := [each for each in self._sets() if each.state != "discarded"]:
            return sets
        if services := self._services_left_out(self._store.change_sets(run.key)):
            what = f"{services[0].label} is a service, so its changes are all that anybody made while it ran"
            remedy = f"nothing was changed; read its diff, then name it: {self._call(verb, services[0])}"
            raise MurError("E-ARG-006", what, remedy)
        whose = job.label if job else f"run {run.id}"
        whose = f"attempt {self._attempt} of {whose}" if self._attempt else whose
        if self._sets():
            raise MurError(
                "E-ARG-006", f"the changes of {whose} were discarded", "resume it to make them anew"
            )
        why = next((text for text in run.warnings if text.startswith("warning[W-GIT-001]")), None)
        remedy = "it changed no file in a cwd" if self._in_place else "it never got its copy"
        raise MurError("E-ARG-006", f"{whose} has no changes on record to {verb}", why or remedy)

    def _only_serves(self) -> bool:
        """Whether all but its services have ended, and the whole run is meant."""
        unfinished = self._store.jobs_in(self._run.key, UNFINISHED)
        return not (self._job or self._run.fleet) and self._in_place and all(job.ready for job in unfinished)

    def _sets(self) -> list[ChangeRecord]:
        store, key = self._store, self._run.key
        sets = store.change_sets(key, self._job.job) if self._job else store.change_sets(key)
        services = {job.job for job in self._services_left_out(sets)}
        return [each for each in sets if self._attempt in (None, each.attempt) and each.job not in services]

    def _services_left_out(self, sets: Sequence[ChangeRecord]) -> list[JobRecord]:
        """A service's set holds all that anybody did while it ran, so it counts only if it is named."""
        if not (self._in_place and self._is_whole_run):
            return []
        jobs = self._store.jobs_numbered(self._run.key, [each.job for each in sets if each.job is not None])
        return [job for job in jobs if job.ready]

    async def _chosen(self, verb: str, catalog: Catalog, paths: Sequence[str] | None) -> list[ChangeRecord]:
        if paths is not None and not paths:
            raise MurError("E-ARG-001", "paths is empty", "name some, or leave it out for all")
        sets = await self._saved_sets(verb)
        for project in {each.project for each in sets}:
            require_allowed(project, catalog.home, catalog.settings.roots)
        if self._in_place and self._job:
            others = dict.fromkeys(
                job for each in sets for job in self._store.makers(each) if job != self._job.job
            )
            if others:
                shared = few([str(job) for job in others])
                self._warnings.append(
                    f"this covers the jobs that ran beside it too, since they share its set: {shared}"
                )
        return sets

    async def _merge(self, sets: Sequence[ChangeRecord], merging: Coroutine[None, None, Applied]) -> Applied:
        """The mark lands first, so that after a kill each set's own record is asked."""
        roster = self._store.roster
        with closing(merging):
            await roster.set_states(dict.fromkeys((each.id for each in sets), UNKNOWN))
            try:
                return await merging
            finally:
                with anyio.CancelScope(shield=True), suppress(MurError):
                    states = {each.id: each.kept(self._machine).summary().state for each in sets}
                    await roster.set_states(
                        {key: state for key, state in states.items() if state != "half done"}
                    )

    async def _mixed_with(self, record: ChangeRecord) -> str | None:
        """Names the applied alternatives of the same run that touch the same files, and how to undo them."""
        sets = [] if record.in_place else self._store.change_sets(self._run.key)
        others = [
            each for each in sets if each.job != record.job and each.state in ("applied", "partly applied")
        ]
        kept, files, jobs = record.kept(self._machine), set[str](), {}
        touched = await kept.touched() if others else set()
        for other in reversed(others):
            both = touched & await (theirs := other.kept(self._machine)).touched()
            if both and other.job is not None and not (kept.includes(theirs) or theirs.includes(kept)):
                files |= both
                jobs[other.job] = self._store.job(self._run, other.job)
        named = list(jobs.values())[:3]
        who, undoing = (
            " and ".join(job.label for job in named),
            "; ".join(self._call("undo", job) for job in named),
        )
        return (
            f"{who}, already applied, changed {few(sorted(files))} too; undo that: {undoing}"
            if jobs
            else None
        )

    def _ending(self, record: ChangeRecord) -> str:
        if not self._job:
            return self._run.state
        attempts = (*self._store.earlier_attempts(self._run.key, self._job.job), self._job)
        return next((each.state for each in attempts if each.attempt == record.attempt), self._job.state)

    def _call(self, verb: str, job: JobRecord | None, via: Via | None = None) -> str:
        attempt = self._attempt if job is self._job else None
        given = {"job": job and job.job, "attempt": attempt}.items()
        if (via or self._via) == "cli":
            return f"mur-mcp {verb} {self._run.id}" + "".join(
                f" --{k} {v}" for k, v in given if v is not None
            )
        return f"mur_job_{verb} run_id={self._run.id}" + "".join(
            f" {k}={v}" for k, v in given if v is not None
        )

    def _reply(self, sets: Sequence[ChangeRecord], applied: Applied) -> AppliedChanges:
        reply: AppliedChanges = {
            "run_id": self._run.id,
            "cwd": short_line(", ".join(dict.fromkeys(str(each.project) for each in sets)), 1000) or "",
            "files": fitting_items(applied.files, 3500),
            "files_count": len(applied.files),
            "already_applied": applied.unchanged,
        }
        if self._job:
            reply["job"] = self._job.job
        if warnings := [*dict.fromkeys((*applied.warnings, *self._warnings))]:
            reply["warnings"] = fitting_warnings(warnings, 2500)
        return reply
