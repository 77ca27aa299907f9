"""What the server costs when it is not working: start, memory, idle CPU and a full store."""

import compileall
import sqlite3
import time
from contextlib import closing
from statistics import median

from bench.measuring import (
    EMPTY,
    MUR,
    against,
    family,
    finish,
    is_at_rest,
    new_home,
    timed,
    under,
    warm_server,
)
from tests.support.mur import REPOSITORY, until
from tests.support.wire import Wire


def _to_tools_list(env, program):
    started = time.perf_counter()
    with Wire(env, program) as wire:
        wire.request("tools/list")
        return time.perf_counter() - started


def _family_megabytes(wire, measure):
    return sum(getattr(process.memory_full_info(), measure) for process in family(wire)) / 1e6


def start():
    # pip compiles an installed package, and has compiled the baseline's.
    compileall.compile_dir(REPOSITORY / "src", quiet=1)
    with new_home() as mur:
        ours, empty = zip(
            *((_to_tools_list(mur.env, MUR), _to_tools_list(mur.env, EMPTY)) for _ in range(15)), strict=True
        )
        yield against("start to `tools/list`", median(ours), median(empty), "empty server", 1.1)
        with warm_server(mur) as wire, Wire(mur.env, EMPTY) as other:
            other.call("nothing")

            def memory(work, measure, most=None):
                sizes = (_family_megabytes(each, measure) for each in (wire, other))
                return against(work, *sizes, "empty server", most, "MB")

            kept = memory("memory in the 2 s after a batch of 8, counting shared pages once", "pss")
            until(lambda: is_at_rest(wire))
            yield memory("idle memory, with its helpers", "rss", 1.3)
            # The helpers are forks of one another, so most of what each has resident is the same pages.
            yield memory("the same, counting shared pages once", "pss")
            yield kept


def idle(seconds=35):
    """Long enough to include a heartbeat."""
    with new_home() as mur, warm_server(mur) as wire:
        before = sum(sum(process.cpu_times()[:2]) for process in family(wire))
        time.sleep(seconds)
        used = sum(sum(process.cpu_times()[:2]) for process in family(wire)) - before
    yield under("idle CPU", 100 * used / seconds, 0.5, "% of a core")


def _fill(mur, copies):
    """Copies the rows of the store's one run, which has 100 jobs."""
    with closing(sqlite3.connect(mur.home / "mcp/store.sqlite3")) as store, store:
        run, job = (
            [row[1] for row in store.execute(f"PRAGMA table_info({table})")] for table in ("runs", "jobs")
        )
        for key in range(2, copies + 2):
            store.execute(
                f"INSERT INTO runs SELECT ?, ?, {', '.join(run[2:])} FROM runs WHERE key = 1",
                [key, f"r{key}"],
            )
            store.execute(f"INSERT INTO jobs SELECT ?, {', '.join(job[1:])} FROM jobs WHERE run = 1", [key])
        assert store.execute("SELECT count(*) FROM jobs").fetchone()[0] >= 100_000


def full_store():
    with new_home() as full, new_home() as empty:
        with Wire(full.env, MUR) as wire:
            finish(wire, ["true"] * 100)
        _fill(full, 1000)
        with warm_server(full) as first, warm_server(empty) as second:
            times = {(wire, call): [] for wire in (first, second) for call in ("dispatch", "status")}
            for wire in [first, second] * 200:
                times[wire, "dispatch"].append(timed(wire.start, ["true"]))
                run_id = finish(wire, ["true"])["run_id"]
                times[wire, "status"].append(timed(wire.call, "mur_job_status", run_id=run_id))
    for call in ("dispatch", "status"):
        yield against(
            f"{call}, 100,000 stored jobs",
            median(times[first, call]),
            median(times[second, call]),
            "empty store",
            1.5,
        )
