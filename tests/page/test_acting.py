"""An action hits what was on show, or nothing."""

import json
import sys

import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, confirm, job_rows, log_lines, notice, refusal
from tests.support.model import BILLED, call
from tests.support.mur import REPOSITORY
from tests.support.page import Site

pytestmark = pytest.mark.page

ASKS = {"tools": [{"pattern": "write_file", "policy": "ask"}]}
# Clicks each Approve button at the instant that it appears or moves, as a hand already on its way would.
HASTY_HAND = """() => {
  const places = new Map();
  const look = () => [...document.querySelectorAll(".question button.primary")];
  for (const each of look()) places.set(each, each.getBoundingClientRect().y);
  window.hastyClicks = 0;
  new MutationObserver(() => {
    for (const each of look().filter((each) => places.get(each) !== each.getBoundingClientRect().y)) {
      places.set(each, each.getBoundingClientRect().y);
      window.hastyClicks++;
      each.click();
    }
  }).observe(document.body, { childList: true, subtree: true });
}"""


def test_cards_keep_their_places_and_a_new_or_moved_one_takes_no_click(mur, server, model, page, visit):
    agent, cards = mur.agent(entitlements=ASKS), page.locator(".question")

    def ask(name):
        model.script(call("write_file", path=name, content="x"), "Finished.")
        return server.run("Write.", agent=agent, cwd=mur.project)["run_id"]

    first = ask("one")
    expect(cards).to_have_count(1)
    place = cards.first.bounding_box()
    page.evaluate(HASTY_HAND)
    ask("two")
    expect(cards).to_contain_text(["one", "two"])
    assert cards.first.bounding_box() == place
    place = cards.last.bounding_box()
    button(cards.first, "Approve").click()
    expect(page.locator(".vacant")).to_have_count(1)
    assert server.wait(first)["state"] == "done"
    ask("three")
    expect(cards).to_contain_text(["two", "three"])
    assert cards.first.bounding_box() == place
    page.mouse.move(0, 0)
    expect(page.locator(".vacant")).to_have_count(0)
    expect(button(cards.first, "Approve")).to_be_enabled()
    assert page.evaluate("hastyClicks") == 4
    assert [file.name for file in mur.project.iterdir()] == ["one"]
    expect(cards).to_have_count(2)


def test_apply_takes_the_attempt_that_was_shown_and_a_stale_action_is_refused(mur, server, page, site, visit):
    project = mur.repository({"value": "0\n"})
    run_id = server.run("echo more >> value", cwd=project, isolation="copy")["run_id"]
    visit(f"runs/{run_id}/jobs/0?tab=changes")
    button(page, "Rerun…").click()
    server.resume(run_id, job=0)
    button(page, "Rerun").click()
    expect(refusal(page)).to_contain_text("job 0 has changed since it was shown")
    button(page, "Back").click()
    assert server.status(run_id)["jobs"][0]["attempts"] == 2
    expect(page.locator(".log-line.added")).to_have_text(["+more", "+more"])
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.locator(".log-line.added")).to_have_text(["+more"])
    button(page, "Apply…").click()
    server.resume(run_id, job=0)
    button(page, "Apply").click()
    expect(notice(page)).to_contain_text("Applied to")
    assert (project / "value").read_text() == "0\nmore\n"
    button(page, "Undo…").click()
    server.call("mur_job_undo", run_id=run_id, job=0, attempt=1)
    button(page, "Undo").click()
    expect(refusal(page)).to_contain_text("were shown as applied, and are now undone")


def test_a_terminal_gets_every_line_in_order_and_none_after_its_end(mur, server, page, visit):
    task = "echo >> starts; read -sp 'Password: ' word; echo; echo ${#word}; cat > lines"
    run_id = server.start({"description": task, "terminal": True}, cwd=mur.project)
    visit(f"runs/{run_id}/jobs/0")
    field = page.get_by_label("Type a line")
    expect(field).to_have_css("-webkit-text-security", "disc")
    field.press_sequentially("hunter2\n")
    expect(log_lines(page).last).to_have_text("7")
    quick = "".join(f"line {number}\n" for number in range(8))
    field.press_sequentially(quick)
    page.keyboard.insert_text("pasted\nlines\n")
    page.keyboard.press("Enter")
    button(page, "Ctrl-D").click()
    expect(badge(page)).to_have_text("done")
    assert (mur.project / "lines").read_text() == f"{quick}pasted\nlines\n"
    field.press("Enter")
    expect(notice(page)).to_contain_text("nothing was typed")
    assert (mur.project / "starts").read_text() == "\n"


def test_a_rerun_has_the_runs_environment_and_is_offered_where_it_works(mur, page):
    server, site = (
        mur.serve_process(env={"NODE_ENV": "of-the-run"}),
        Site(mur, env={"NODE_ENV": "of-the-page"}),
    )
    run_id = server.run(
        {"name": "build", "description": "echo $NODE_ENV; test -e mended"},
        {"name": "test", "description": "true", "after": ["build"]},
        cwd=mur.project,
    )["run_id"]
    page.goto(site.url)
    page.goto(f"{site.root}#/runs/{run_id}?state=failed")
    expect(job_rows(page)).to_have_count(1)
    expect(page.locator(".heading button")).to_have_text(["Rerun failed"])
    page.goto(f"{site.root}#/runs/{run_id}/jobs/1")
    expect(page.locator(".banner")).to_contain_text("build")
    expect(page.locator(".heading button")).to_have_count(0)
    page.keyboard.press("u")
    (mur.project / "mended").touch()
    button(page, "Rerun failed").click()
    expect(notice(page)).to_contain_text("running again")
    expect(badge(page)).to_have_text("done")
    expect(job_rows(page)).to_have_count(2)
    expect(page.locator(".banner")).to_have_count(0)
    assert server.output(run_id, job=0) == "of-the-run\n"


def test_a_cap_below_what_is_spent_is_refused(mur, server, model, page, visit):
    model.install(mur, **BILLED)
    model.script("Done.")
    visit(f"runs/{server.run('Go.', agent=mur.agent())['run_id']}/jobs/0")
    button(page, "Rerun…").click()
    page.get_by_label("New spending cap").fill("0.01")
    button(page, "Rerun").click()
    expect(refusal(page)).to_contain_text("spent")
    assert len(model.requests) == 1


def test_a_conflict_is_reported_though_its_dialog_was_closed(mur, server, page, visit):
    project = mur.repository({"value": "0\n"})
    visit(f"runs/{server.run('echo 1 > value', cwd=project, isolation='copy')['run_id']}/jobs/0")
    (project / "value").write_text("mine\n")
    held = []
    page.route(
        "**/api",
        lambda route: held.append(route) if '"apply"' in route.request.post_data else route.continue_(),
    )
    confirm(page, "Apply")
    button(page, "Back").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    held[0].continue_()
    expect(notice(page)).to_contain_text("conflict")
    assert (project / "value").read_text() == "mine\n"


def test_an_agent_clis_approvals_show_its_whole_command_and_its_edit(mur, server, page, visit):
    agent = mur.agent(
        inference={
            "transport": "acp",
            "command": sys.executable,
            "args": [str(REPOSITORY / "tests/support/asking_cli.py")],
        },
        capabilities={
            "shell": {"allow": ["bash"]},
            "network": {"allow": ["*"]},
            "filesystem": {"read": [str(REPOSITORY / "tests/support")]},
        },
        entitlements={"tools": [{"pattern": "*", "policy": "ask"}]},
    )
    script = "".join(f'echo "step {number}"\n' for number in range(400)) + "rm -r x\u200b # \x1b[8mhidden"
    edit = {"type": "diff", "path": "a.py", "oldText": "kept\nold", "newText": "kept\nnew"}
    calls = [{"kind": "execute", "rawInput": {"command": script}}, {"kind": "edit", "content": [edit]}]
    run_id = server.run(json.dumps(calls), agent=agent, cwd=mur.project)["run_id"]
    visit(f"runs/{run_id}")
    shown = page.locator(".question pre")
    expect(shown.locator(".invisible")).to_have_count(2)
    assert shown.last.text_content().startswith(script.partition("\u200b")[0])
    assert shown.last.text_content().endswith("[8mhidden")
    page.get_by_label("Why it is denied").fill("it hides something")
    page.keyboard.press("Enter")
    expect(shown.locator(".removed")).to_have_text("-old")
    expect(shown.locator(".added")).to_have_text("+new")
    button(page, "Approve").click()
    expect(badge(page)).to_have_text("done")
    assert server.output(run_id) == "reject_once allow_once"
