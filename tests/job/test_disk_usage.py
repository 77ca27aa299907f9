"""Many jobs measure their folders at once, and the event loop must not pay for each pair of them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio

from mur_mcp.job.machine import DiskUsage, Gauge


def test_asking_about_a_folder_costs_the_same_however_many_walks_wait(tmp_path):
    large = tmp_path / "large"
    for number in range(2000):
        (large / str(number)).mkdir(parents=True)

    async def seconds_to_ask():
        disks = DiskUsage()
        with ExitStack() as stack:
            # These keep the walkers busy, so that the other walks pile up.
            for number in range(20):
                (link := tmp_path / f"link-{number}").symlink_to(large)
                stack.enter_context(disks.gauge(link)).measure()
            started = time.thread_time()
            walks = [stack.enter_context(disks.gauge(tmp_path / str(n))).measure() for n in range(8000)]
            seconds = time.thread_time() - started
            assert {(await walk.get()).total() for walk in walks} == {0}
        return seconds

    assert anyio.run(seconds_to_ask) < 2


def test_a_walk_is_shared_while_it_lasts_and_forgotten_with_the_last_job(tmp_path):
    async def check():
        disks = DiskUsage()
        with disks.gauge(tmp_path) as gauge, disks.gauge(tmp_path) as other:
            first = gauge.measure()
            assert other.measure() is first
            size = (await first.get()).total()
            (tmp_path / "new").write_bytes(bytes(8192))
            assert (await other.measure().get()).total() >= size + 8192
        with disks.gauge(tmp_path) as later:
            assert later.latest is None

    anyio.run(check)


def test_a_small_folder_is_measured_before_a_job_starts_though_the_walkers_are_busy(tmp_path):
    (tmp_path / "given").write_bytes(bytes(8192))

    async def check(walkers, free):
        gauge = Gauge(tmp_path, walkers)
        gauge.users = 2
        gauge.measure()
        baseline = await gauge.at_start()
        (tmp_path / "new").write_bytes(bytes(1 << 20))
        free.set()
        assert (await baseline.get()).total() == 8192
        assert (await gauge.measure().get()).total() == 8192 + (1 << 20)

    with ThreadPoolExecutor(1) as walkers:
        walkers.submit((free := threading.Event()).wait, 60)
        anyio.run(check, walkers, free)
