"""A workspace's life: planned, opened, saved and applied. Each step can be cancelled, and repeated."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from mur_mcp.config.home import Home
from mur_mcp.config.settings import HostSettings
from mur_mcp.errors import MurError
from mur_mcp.records.folder import JobFolder
from mur_mcp.sandbox import Host
from mur_mcp.workspace import store
from mur_mcp.workspace.applying import Applied, apply
from mur_mcp.workspace.branch import Committer
from mur_mcp.workspace.changes import Change, ChangeSet, blobs_folder
from mur_mcp.workspace.copy import Copy
from mur_mcp.workspace.diff import write_diff
from mur_mcp.workspace.earlier_release import adopt
from mur_mcp.workspace.files import Blobs
from mur_mcp.workspace.git import Git, Repository
from mur_mcp.workspace.layers import drop_git_layers, prepare_layers
from mur_mcp.workspace.manifest import load_manifest, load_snapshot
from mur_mcp.workspace.merge import combine, entries_with
from mur_mcp.workspace.recording import Recorder, ignored_summary
from mur_mcp.workspace.store import ProjectStore
from mur_mcp.workspace.threads import in_own_thread, locked
from mur_mcp.workspace.worktree import Changes, Snapshot, Worktree, WorktreePlan


class WorkspaceMachine(Protocol):
    """What workspaces need of the machine that they are on."""

    @property
    def home(self) -> Home: ...

    @property
    def settings(self) -> HostSettings: ...

    @property
    def host(self) -> Host: ...


async def require_isolable(machine: WorkspaceMachine, cwd: Path, branch: bool) -> None:
    await in_own_thread(_project_of, cwd, branch)


async def plan_workspace(machine: WorkspaceMachine, plan: WorktreePlan, cwd: Path, owner: Path) -> Worktree:
    """Takes the snapshot, unless there is one to start from. An earlier attempt's work is saved first."""
    earlier = load_snapshot(owner / "snapshot") if (owner / "snapshot").exists() else plan.base
    if earlier:
        await save_workspace(machine, Worktree(earlier, plan.branch or "", owner, cwd))
    with _explained("the project cannot be copied", "mend that, then resume the job"):
        can_remap = await machine.host.can_remap()
        return await in_own_thread(_plan, machine.home, plan, earlier, cwd, owner, can_remap)


async def open_workspace(machine: WorkspaceMachine, worktree: Worktree, cwd: Path) -> None:
    with _explained("the project cannot be copied", "mend that, then resume the job"):
        await in_own_thread(_open, machine.home, worktree, cwd)


async def save_workspace(machine: WorkspaceMachine, worktree: Worktree) -> Changes:
    """Records the changes, commits them and gives the copy up. If that fails, the copy stays as it is."""
    remedy = f"they are kept in {worktree.root}; mend that, and `mur-mcp gc` saves them"
    with _explained("the job's changes could not be saved", remedy):
        return await in_own_thread(_save, machine.home, machine.settings, worktree)


async def apply_workspace(machine: WorkspaceMachine, worktree: Worktree) -> Applied:
    """Needs only the changes to be on record, so work whose branch could not be made can still be had."""
    with _explained("the changes cannot be applied", "mend that, and apply again"):
        return await in_own_thread(_apply, machine.home, worktree)


async def collect_copies(machine: WorkspaceMachine) -> None:
    """Removes what only forgotten runs needed."""
    with _explained("old copies cannot be removed", "mend that, and run `mur-mcp gc`"):
        await in_own_thread(store.collect, machine.home, machine.settings.spare_copies_max_bytes)


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror}: {str(error.filename)[-150:]}" if error.filename else error.strerror
        raise MurError("E-GIT-001", f"{what}: {cause or error}", remedy) from None
    except MurError as error:
        if error.code != "E-GIT-001":
            raise
        raise MurError("E-GIT-001", f"{what}: {error.what}", remedy) from None


def _project_of(cwd: Path, branch: bool) -> Repository:
    """The whole repository, unless it only happens to lie around a folder that needs no branch."""
    if branch:
        return Repository.around(cwd)
    Git(cwd)("--version")
    with suppress(MurError):
        repository = Repository.around(cwd)
        is_home = Path.home().resolve().is_relative_to(repository.top)
        if repository.top == cwd or not (is_home or Git(cwd)("check-ignore", ".", accept=(0, 1))):
            return repository
    return Repository.absent(cwd)


def _plan(
    home: Home, plan: WorktreePlan, earlier: Snapshot | None, cwd: Path, owner: Path, can_remap: bool
) -> Worktree:
    known = [each for each in (earlier, *(followed.base for followed in plan.follows)) if each]
    known = [each for each in known if cwd.is_relative_to(each.repository.top)]
    repository = known[0].repository if known else _project_of(cwd, bool(plan.branch))
    project, copies = repository.top, ProjectStore.of(home, repository.top)
    # A copy at the project's path would hide either of these.
    remapped = can_remap and not any(
        each.is_relative_to(project) for each in (home.root, Path.home().resolve())
    )
    with copies.in_use():
        usable = (each for each in known if copies.has(each) and each.remapped == remapped)
        base = next(usable, None) or copies.snapshot(
            plan.key, repository, branch=bool(plan.branch), remapped=remapped
        )
        owner.mkdir(parents=True, exist_ok=True)
        copies.hold(base, owner / "snapshot")
    follows = tuple(
        (each.project, each.owner) for each in plan.follows if each.project.is_relative_to(project)
    )
    return Worktree(base, plan.branch or "", owner, cwd, follows)


def _blobs(home: Home, worktree: Worktree) -> Blobs:
    followed = (blobs_folder(owner) for _, owner in worktree.follows)
    return Blobs(
        blobs_folder(worktree.owner), ProjectStore.of(home, worktree.project).blobs_folder, *followed
    )


def _followed_changes(worktree: Worktree) -> Iterator[dict[str, Change]]:
    for project, owner in worktree.follows:
        prefix = "".join(f"{part}/" for part in project.relative_to(worktree.project).parts)
        yield {prefix + path: change for path, change in ChangeSet.load(owner).paths.items()}


def _open(home: Home, worktree: Worktree, cwd: Path) -> None:
    owner, copy = worktree.owner, Copy(worktree, ProjectStore.of(home, worktree.project))
    with locked(worktree.lock):
        if worktree.open_marker.exists():
            return
        manifest, changes, blobs = (
            load_manifest(owner / "snapshot"),
            ChangeSet.load(owner),
            _blobs(home, worktree),
        )
        if sets := [each for each in (changes.paths, *_followed_changes(worktree)) if each]:
            changes.paths = combine(sets, manifest, blobs)
            changes.store(owner, blobs)
        copy.fill(owner / "snapshot", manifest, entries_with(manifest, changes.paths), blobs)
        prepare_layers(worktree)
        work = worktree.root / cwd.relative_to(worktree.project)
        if work.resolve() != work:
            raise MurError(
                "E-ARG-004", f"in the job's copy, cwd {cwd} is a link", "pass a folder of the sources"
            )
        work.mkdir(parents=True, exist_ok=True)
        worktree.open_marker.touch()


def _save(home: Home, settings: HostSettings, worktree: Worktree) -> Changes:
    owner, copy = worktree.owner, Copy(worktree, ProjectStore.of(home, worktree.project))
    # Any server may save what a dead one left.
    with locked(worktree.lock):
        if not worktree.base.id:
            adopt(worktree)
        elif not worktree.open_marker.exists():
            copy.discard()
        else:
            manifest, changes, blobs = (
                load_manifest(owner / "snapshot"),
                ChangeSet.load(owner),
                _blobs(home, worktree),
            )
            touched = copy.touched()
            Recorder(worktree, manifest, changes.paths, blobs).record(copy, touched)
            changes.store(owner, blobs)
            diffstat = write_diff(changes.sources(), blobs, JobFolder(owner).diff)
            committer = Committer(worktree, manifest, changes, blobs)
            branch = committer.commit() if worktree.branch else None
            ignored = ignored_summary(worktree, manifest, changes.paths)
            changes.summary = Changes(branch, diffstat, ignored, (*manifest.warnings, *committer.warnings))
            changes.store(owner, blobs)
            worktree.open_marker.unlink()
            blobs.keep_only(changes.blobs())
            drop_git_layers(worktree)
            try:
                copy.release(manifest, touched, changes.paths, settings.spare_copies_max_bytes)
            except OSError:
                copy.discard()
            return changes.summary
        return ChangeSet.load(owner).summary


def _apply(home: Home, worktree: Worktree) -> Applied:
    owner, copies = worktree.owner, ProjectStore.of(home, worktree.project)
    with locked(worktree.lock), locked(copies.lock("apply")):
        if not worktree.base.id:
            adopt(worktree)
        elif worktree.open_marker.exists():
            copy, changes, blobs = Copy(worktree, copies), ChangeSet.load(owner), _blobs(home, worktree)
            Recorder(worktree, load_manifest(owner / "snapshot"), changes.paths, blobs).record(
                copy, copy.touched()
            )
            changes.store(owner, blobs)
        if not ChangeSet.exists(owner):
            raise MurError("E-ARG-006", "the job never got its copy, so it has no changes", "resume it")
        return apply(worktree)
