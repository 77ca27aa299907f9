"""The page stays quick with the largest run, and with a very long log."""

import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.page.finding import job_rows, log_lines
from tests.support.mur import Gate

pytestmark = pytest.mark.page


@contextmanager
def quickly(what):
    started = time.monotonic()
    yield
    print(f"{what}: {(taken := time.monotonic() - started):.2f} s")
    assert taken < 2


def test_ten_thousand_jobs(mur, server, page, visit):
    tasks = [Gate(mur.project).command, *(f"echo shard-{number}." for number in range(1, 10_000))]
    run_id = server.start(*tasks, cwd=mur.project, max_concurrency=1)
    expect(page.locator("a.run")).to_contain_text("9,999 queued")
    with quickly("open 10,000 jobs"):
        visit(f"runs/{run_id}")
        job_rows(page).nth(99).wait_for()
    with quickly("go to the last of them"):
        page.get_by_role("link", name="Last").click()
        page.get_by_text("shard-9999.").wait_for()
    with quickly("find one"):
        page.get_by_label("Find a job").fill("shard-7777.")
        page.get_by_text("echo shard-7777.").wait_for()
    expect(job_rows(page)).to_have_count(1)


def test_a_hundred_megabytes_of_output(server, page, visit):
    task = "yes 'one of very many lines' | head -c 100M; echo; echo the needle; seq 9000"
    run_id = server.run(task)["run_id"]
    with quickly("open 100 MiB of output"):
        visit(f"runs/{run_id}/jobs/0")
        log_lines(page).get_by_text("9000", exact=True).wait_for()
    expect(page.locator(".size")).to_contain_text("dropped from the middle")
    with quickly("search it"):
        page.get_by_label("Search the output").fill("needle")
        page.locator("mark").wait_for()
    expect(page.locator("mark")).to_be_in_viewport()
    assert log_lines(page).count() <= 1600
