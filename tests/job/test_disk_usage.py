"""Many jobs measure their folders at once, and the event loop must not pay for each pair of them."""

import time
from contextlib import ExitStack

import anyio

from mur_mcp.job.machine import DiskUsage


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
