"""Command jobs: throughput, handles and waking."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import psutil

from bench.measuring import (
    EMPTY,
    against,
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


BACKENDS = ("namespaces", "landlock")


@contextmanager
def _server_with(backend):
    with new_home() as mur:
        mur.configure(host={"sandbox": backend})
        with warm_server(mur) as wire:
            yield wire


def batch():
    ours, theirs, bare = {backend: [] for backend in BACKENDS}, [], []
    with ExitStack() as stack:
        wires = {backend: stack.enter_context(_server_with(backend)) for backend in BACKENDS}
        env = stack.enter_context(new_home()).env
        peer = stack.enter_context(Wire(env, yieldshell(), subprocess.DEVNULL))
        _yieldshell_batch(peer, 8)
        for _ in range(7):
            for backend, wire in wires.items():
                ours[backend].append(timed(finish, wire, ["true"] * 200))
            theirs.append(timed(_yieldshell_batch, peer, 200))
            bare.append(timed(_xargs, 200))
    for backend, times in ours.items():
        work = f"200 `true` jobs, {backend}"
        yield against(work, median(times), median(theirs), "mcp-yieldshell", 0.6)
        yield against(work, median(times), median(bare), "xargs", 3)


def profile(count=2000):
    """Where a short job's CPU time goes."""

    def seconds(wire):
        server = psutil.Process(wire.process.pid)
        own, helpers = server.cpu_times(), [each.cpu_times() for each in server.children(recursive=True)]
        return {
            "the server's Python": own.user,
            "its helpers' Python": sum(each.user for each in helpers),
            "the kernel, for the server": own.system,
            "the kernel, for the helpers": sum(each.system for each in helpers),
            "the confined bash": sum(each.children_user + each.children_system for each in helpers),
        }

    started = sum(os.times()[2:4])
    _xargs(count)
    bare = (sum(os.times()[2:4]) - started) / count
    for backend in BACKENDS:
        with _server_with(backend) as wire:
            before = seconds(wire)
            finish(wire, ["true"] * count)
            used = {part: (total - before[part]) / count for part, total in seconds(wire).items()}
        for part, cost in used.items():
            yield against(f"CPU for each job, {backend}: {part}", cost, bare, "xargs and bash", None)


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
