"""Every action, taken in the page on runs that another server owns."""

import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, confirm, job_rows, log_lines, notice, refusal
from tests.support.model import call
from tests.support.mur import Gate, new_marker, processes_with, until
from tests.support.page import waits_for_approval

pytestmark = pytest.mark.page


def test_approve_and_deny_from_the_list(mur, server, model, page, visit):
    run_id = waits_for_approval(mur, server, model, "first", "second")
    server.run("echo newer")
    expect(page.locator("main h2")).to_have_text(["Needs you", "Ended"])
    expect(page).to_have_title("(1) Runs · mur-mcp")
    button(page, "Approve").click()
    expect(notice(page)).to_contain_text("Approved")
    expect(page.locator(".question")).to_contain_text("second")
    page.get_by_label("Why it is denied").fill("not that one")
    page.keyboard.press("Enter")
    expect(notice(page)).to_contain_text("Denied")
    assert server.wait(run_id)["jobs"][0]["refused_calls"] == ["write_file: refused by a person"]
    assert [file.name for file in mur.project.iterdir()] == ["first"]
    assert "not that one" in model.requests[-1].last
    visit(f"runs/{run_id}/jobs/0")
    expect(page.locator(".call summary")).to_have_text(["write_filefirst", "write_filesecond"])
    page.locator(".call summary").last.click()
    expect(page.get_by_text("a person denied this call")).to_be_visible()
    expect(page.locator(".turn").last).to_contain_text("Finished.")


def test_answer_a_question_and_resume_with_a_message(mur, server, model, page, visit):
    model.script(call("request_input", prompt="Which port?"), "Noted.")
    run_id = server.run("Ask me.", agent=mur.agent())["run_id"]
    visit(f"runs/{run_id}/jobs/0")
    button(page, "Answer").click()
    expect(notice(page)).to_contain_text("the answer is empty")
    page.get_by_label("Your answer").press_sequentially("port 8080, just", delay=60)
    page.keyboard.press("Enter")
    expect(badge(page)).to_have_text("done")
    assert "port 8080, just" in model.requests[-1].last
    button(page, "Rerun…").click()
    page.get_by_label("Message").fill("Now the host.")
    button(page, "Rerun").click()
    expect(page.locator(".told").last).to_contain_text("Now the host.")


def test_cancel_a_job_then_the_run_then_resume(mur, server, page, visit):
    marker, gate = new_marker(), Gate(mur.project)
    run_id = server.start(
        f"test -e again || sleep {marker}", f"test -e again || {gate.command}", cwd=mur.project
    )
    until(lambda: processes_with(marker))
    visit(f"runs/{run_id}/jobs/0")
    confirm(page, "Cancel job")
    expect(notice(page)).to_contain_text("Job 0 is cancelled")
    assert not processes_with(marker)
    assert server.status(run_id)["counts"] == {"stopped": 1, "running": 1}
    page.get_by_role("link", name=run_id).click()
    confirm(page, "Cancel run")
    expect(badge(page)).to_have_text("stopped")
    (mur.project / "again").touch()
    button(page, "Resume…").click()
    page.get_by_label("New deadline").fill("soon")
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text("bad deadline")
    page.get_by_label("New deadline").fill("5m")
    button(page, "Resume").click()
    expect(badge(page)).to_have_text("done")
    assert server.status(run_id)["counts"] == {"done": 2}


def test_rerun_the_failed_keeps_each_attempt(mur, server, page, visit):
    run_id = server.run(
        {"name": "fine", "description": "echo >> count"},
        {"name": "build", "description": "cat input || { echo 'a.c:1:1: error: no input'; seq 900; false; }"},
        {"name": "test", "description": "true", "after": ["build"]},
        cwd=mur.project,
    )["run_id"]
    visit(f"runs/{run_id}")
    expect(job_rows(page).nth(2).get_by_role("img")).to_have_accessible_name("skipped")
    (mur.project / "input").write_text("mended")
    button(page, "Rerun failed").click()
    expect(badge(page)).to_have_text("done")
    assert (mur.project / "count").read_text() == "\n"
    expect(job_rows(page).nth(1).locator(".bar")).to_have_count(2)
    job_rows(page).nth(1).click()
    expect(log_lines(page)).to_have_text(["mended"])
    page.get_by_role("link", name="Attempt 1").click()
    expect(log_lines(page).last).to_have_text("900")
    page.get_by_role("link", name="error: no input").click()
    page.reload()
    expect(page.locator(".log-line[aria-current]")).to_have_text("a.c:1:1: error: no input")
    expect(page.locator(".log-line[aria-current]")).to_be_in_viewport()


def test_compare_isolated_jobs_and_apply_one(mur, server, page, visit):
    project = mur.repository({"value": "0\n"})
    tasks = ("echo 1 > value", "echo 2 > value; echo new > 'é x'", "echo 1 > value")
    run_id = server.run(*tasks, cwd=project, isolation="worktree")["run_id"]
    visit(f"runs/{run_id}")
    page.get_by_role("link", name="Compare", exact=True).click()
    expect(page.get_by_role("row", name="value").locator("td")).to_have_text(
        ["+1 −1", "+1 −1", "+1 −1 same as job 0"]
    )
    expect(page.locator(".log-line.added")).to_have_text(["+1", "+2", "+1"])
    page.get_by_role("link", name="é x").click()
    expect(page.locator(".log-line.added")).to_have_text(["+new"])
    page.get_by_role("checkbox", name="job 2").uncheck()
    expect(button(page, "Apply…")).to_have_count(2)
    button(page, "Apply…").first.click()
    button(page, "Apply").click()
    expect(notice(page)).to_contain_text(f"Applied to {project}: value")
    assert (project / "value").read_text() == "1\n"
    visit(f"runs/{run_id}/jobs/1?tab=changes")
    expect(page.locator("a.file code")).to_have_text(["value", "é x"])
    confirm(page, "Apply")
    expect(refusal(page)).to_contain_text("conflict")
    assert not (project / "é x").exists()
