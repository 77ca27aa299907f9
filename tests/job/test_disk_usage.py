"""Many jobs measure their folders at once, and the event loop must not pay for each pair of them."""

import time

import anyio

from mur_mcp.job.disk_usage import DiskUsage


def test_asking_about_a_folder_costs_the_same_however_many_walks_wait(tmp_path):
    large = tmp_path / "large"
    for number in range(2000):
        (large / str(number)).mkdir(parents=True)

    async def seconds_to_ask():
        disk = DiskUsage()
        async with anyio.create_task_group() as group:
            # These keep the walkers busy, so that the other walks pile up.
            for _ in range(2):
                group.start_soon(disk.sizes, *[large] * 10)
            await anyio.wait_all_tasks_blocked()
            started = time.thread_time()
            walks = [disk.walk(tmp_path / str(number)) for number in range(8000)]
            seconds = time.thread_time() - started
        assert {await walk.size() for walk in walks} == {0}
        return seconds

    assert anyio.run(seconds_to_ask) < 2


def test_a_walk_is_shared_until_it_is_stale(tmp_path):
    async def check():
        disk = DiskUsage()
        first = disk.walk(tmp_path)
        first_size = await first.size()
        (tmp_path / "new").write_bytes(bytes(8192))
        first.fresh_until = time.monotonic() + 60
        assert disk.walk(tmp_path) is first
        # An older walk that is still fresh must not keep a later one alive.
        inner = disk.walk(tmp_path / "inner")
        assert await inner.size() == 0
        inner.fresh_until = time.monotonic()
        assert disk.walk(tmp_path / "inner") is not inner
        first.fresh_until = time.monotonic()
        assert await disk.walk(tmp_path).size() >= first_size + 8192

    anyio.run(check)
