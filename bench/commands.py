"""Command jobs: throughput, handles and waking."""

import json
import os
import subprocess
import time
from statistics import median

from bench.measuring import (
    EMPTY,
    against,
    family,
    finish,
    megabytes,
    new_home,
    p99,
    timed,
    under,
    warm_server,
    yieldshell,
)
from tests.support.mur import until
from tests.support.wire import Wire


def _yieldshell_batch(peer, count, at_once=8):
    """Its quickest way: one call for each job, which waits for the result, with eight in flight."""
    arguments = {"command": "true", "side_effects": ["NONE"]}
    for number in range(count + at_once):
        if number >= at_once:
            assert json.loads(peer.process.stdout.readline())["result"]["content"][0]["text"].count(
                '"exit_code": 0'
            )
        if number < count:
            peer.post("tools/call", name="execute", arguments=arguments)


def _xargs(count):
    subprocess.run(["xargs", "-P8", "-n1", "bash", "-c"], input=b"true\n" * count, check=True)


def batch():
    ours, theirs, bare = [], [], []
    with new_home() as mur, warm_server(mur) as wire, Wire(mur.env, yieldshell(), subprocess.DEVNULL) as peer:
        _yieldshell_batch(peer, 8)
        for _ in range(7):
            ours.append(timed(finish, wire, ["true"] * 200))
            theirs.append(timed(_yieldshell_batch, peer, 200))
            bare.append(timed(_xargs, 200))
    yield against("200 `true` jobs", median(ours), median(theirs), "mcp-yieldshell", 0.6)
    yield against("200 `true` jobs", median(ours), median(bare), "xargs", 3)


def profile(count=2000):
    """Where a short job's CPU time goes."""

    def seconds(wire):
        server, helper = (process.cpu_times() for process in family(wire))
        return [sum(server[:2]), sum(helper[:2]), sum(helper[2:4])]

    with new_home() as mur, warm_server(mur) as wire:
        before = seconds(wire)
        finish(wire, ["true"] * count)
        used = [(after - earlier) / count for earlier, after in zip(before, seconds(wire), strict=True)]
    started = sum(os.times()[2:4])
    _xargs(count)
    bare = (sum(os.times()[2:4]) - started) / count
    for part, cost in zip(("the server", "the fork server", "the confined bash"), used, strict=True):
        yield against(f"CPU for each job: {part}", cost, bare, "xargs and bash", None)


def scale():
    found = []
    for count in (1000, 10_000):
        with new_home() as mur, warm_server(mur) as wire:
            found.append((timed(finish, wire, ["true"] * count), megabytes(wire)))
    yield against("10,000 jobs: time", found[1][0], found[0][0], "1,000 jobs", 11)
    yield against("10,000 jobs: memory", found[1][1], found[0][1], "1,000 jobs", 1.3, "MB")


def handle():
    with new_home() as mur, warm_server(mur) as wire, Wire(mur.env, EMPTY) as empty:
        ours, calls = [], []
        for _ in range(500):
            time.sleep(0.005)
            ours.append(timed(wire.start, ["true"]))
            time.sleep(0.015)
            calls.append(timed(empty.call, "nothing"))
        yield against("handle, idle, p99", p99(ours), p99(calls), "empty call", 3)
        busy = wire.start(["sleep 600"] * 256, max_concurrency=256)
        until(lambda: wire.call("mur_job_status", run_id=busy)["counts"] == {"running": 256})
        yield under(
            "handle, 256 jobs running, p99", p99([timed(wire.start, ["true"]) for _ in range(500)]), 0.1
        )


def wake():
    with new_home() as mur, warm_server(mur) as wire:
        delays = []
        for _ in range(100):
            status = finish(wire, ["sleep 0.03; echo $EPOCHREALTIME"])
            delays.append(time.time() - float(status["jobs"][0]["output"]))
    yield under("job's end to the wait's return, p50", median(delays), 0.01)
