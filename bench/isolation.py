"""The record of a job in place, and isolated jobs: against git, and as the project grows."""

import shutil
import time
from statistics import median

from bench.measuring import against, finish, new_home, peak_megabytes, timed, under, warm_server
from tests.support.projects import git, repository, write

JOBS, ROUNDS, SMALL = 8, 5, 10_000
WORKTREE = "one `git worktree add`"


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


def _chain(mur, wire):
    jobs = [
        {"name": f"j{n}", "description": f"echo {n} >> src/0/0/{n}.txt", "after": [f"j{n - 1}"] * bool(n)}
        for n in range(JOBS)
    ]
    started = time.perf_counter()
    status = wire.wait(
        wire.call("parallel_jobs", jobs=jobs, cwd=str(mur.project), isolation="copy")["run_id"]
    )
    assert status["counts"] == {"done": JOBS}, status
    return time.perf_counter() - started


def _in_place(mur, wire, size, checkout):
    def job(**options):
        return timed(finish, wire, ["echo 1 >> note"], **options)

    def batch(**options):
        return timed(finish, wire, ["true"] * 200, **options)

    here, first = {"cwd": str(mur.project)}, job(cwd=str(mur.project))
    rounds = [(job(**here), job(), timed(git, mur.project, "status")) for _ in range(3 * ROUNDS)]
    recorded, bare, status = map(median, zip(*rounds, strict=True))
    yield against(f"{size}: what the record adds to a warm job", recorded - bare, status, "`git status`", 5)
    yield against(f"{size}: a project's first record", first - bare, checkout, WORKTREE, 1.5)
    recorded, bare = map(median, zip(*[(batch(**here), batch()) for _ in range(ROUNDS)], strict=True))
    yield against(f"{size}: 200 short jobs in one `cwd`", recorded, bare, "with no `cwd`", 1.5)


def _on(files):
    """Yields its rows, and returns the times of a warm batch and of a chain."""
    size = f"{files:,} files"
    with new_home() as mur:
        mur.configure(host={"spare_copies_max_bytes": 10 << 30})
        _project(mur, files)
        checkout = median(_worktree_add(mur) for _ in range(3))
        with warm_server(mur) as wire:
            yield from _in_place(mur, wire, size, checkout)
            memory = peak_megabytes(wire)
        # So that the first isolated jobs find nothing stored.
        shutil.rmtree(mur.home / "mcp")
        with warm_server(mur) as wire:
            yield against(
                f"{size}: {JOBS} isolated jobs, the first time", _batch(mur, wire), checkout, WORKTREE, 10
            )
            warm = _warm(mur, wire)
            yield against(f"{size}: {JOBS} isolated jobs, warm", warm, checkout, WORKTREE, 2)
            yield against(f"{size}: the same with `copy`", _warm(mur, wire, "copy"), checkout, WORKTREE, 2)
            chain = median(_chain(mur, wire) for _ in range(3))
            yield under(f"{size}: the server's peak memory", max(memory, peak_megabytes(wire)), 200, "MB")
            if files == SMALL:
                write(mur.project, _files("deps", 5 * files))
                _batch(mur, wire)
                work = f"{size}: warm isolated jobs, with {5 * files:,} ignored files"
                yield against(work, _warm(mur, wire), warm, "with none", 1.2)
    return warm, chain


def records_and_copies():
    small, large = (yield from _on(SMALL)), (yield from _on(10 * SMALL))
    yield against("10x the files: warm isolated jobs", large[0], small[0], f"{SMALL:,} files", 10)
    yield against(
        f"10x the files: a chain of {JOBS} isolated jobs", large[1], small[1], f"{SMALL:,} files", 11
    )
