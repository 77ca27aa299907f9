"""Isolated jobs: against `git worktree add`, and as the project and its ignored folders grow."""

import shutil
import time
from statistics import median

from bench.measuring import against, finish, new_home, timed, warm_server
from tests.support.projects import git, repository, write

JOBS, ROUNDS = 8, 5


def _files(folder, count):
    """About 4 KB each, 50 to a folder."""
    return {f"{folder}/{n // 2500}/{n // 50}/{n}.txt": f"line of file {n}\n" * 220 for n in range(count)}


def _project(mur, count):
    repository(mur.project, _files("src", count) | {".gitignore": "deps/\n"})
    # Packed, as a clone is, and not by a collection that starts during the timing.
    git(mur.project, "gc", "--quiet")
    # Git rereads every file that is as new as its index, which a project in use has few of.
    time.sleep(1)
    git(mur.project, "update-index", "--really-refresh", "--force-write-index")


def _batch(mur, wire, isolation="worktree"):
    """Each job changes a file, so each makes a diff and, with `worktree`, a branch."""
    tasks = [f"echo {n} >> src/0/0/{n}.txt" for n in range(JOBS)]
    return timed(finish, wire, tasks, cwd=str(mur.project), isolation=isolation)


def _warm(mur, wire, isolation="worktree"):
    return median(_batch(mur, wire, isolation) for _ in range(ROUNDS))


def _worktree_add(mur):
    seconds = timed(git, mur.project, "worktree", "add", "--quiet", "--detach", mur.folder / "added")
    shutil.rmtree(mur.folder / "added")
    git(mur.project, "worktree", "prune")
    return seconds


def copies(files=10_000):
    name = f"{JOBS} warm isolated jobs on {files:,} files"
    with new_home() as mur, warm_server(mur) as wire:
        _project(mur, files)
        baseline = median(_worktree_add(mur) for _ in range(ROUNDS))
        cold = _batch(mur, wire)
        warm = _warm(mur, wire)
        yield against(name, warm, baseline, "one `git worktree add`", 3)
        yield against("the same with `copy`", _warm(mur, wire, "copy"), baseline, "one `git worktree add`", 3)
        yield against("the same, the first time", cold, baseline, "one `git worktree add`", None)
        write(mur.project, _files("deps", 5 * files))
        _batch(mur, wire)
        yield against(f"the same with {5 * files:,} ignored files", _warm(mur, wire), warm, "with none", 1.2)
    with new_home() as mur:
        mur.configure(host={"spare_copies_max_bytes": 10 << 30})
        with warm_server(mur) as wire:
            _project(mur, 10 * files)
            _batch(mur, wire)
            yield against(f"the same on {10 * files:,} files", _warm(mur, wire), warm, f"{files:,} files", 10)
