"""What the page shows, and how it is got around."""

import json
import re
import signal
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, confirm, fact, job_rows, log_lines
from tests.support.model import BILLED, SILENCE, call
from tests.support.mur import Gate, until
from tests.support.page import Site

pytestmark = pytest.mark.page

HOSTILE = "<img src=x onerror=alert(1)></script><b id=planted>\u202e<a href=javascript:alert(1)>x</a>"
SHOWN = HOSTILE.replace("\u202e", "\ufffd")


def test_an_empty_store_then_a_workflow_live_and_by_keyboard(mur, server, page, visit):
    expect(page.get_by_role("heading")).to_have_text("No runs yet")
    assert "token" not in page.url
    gate = Gate(mur.project)
    run_id = server.start(
        {"name": "build", "description": "true"},
        {"name": "db", "description": "echo up; sleep 600", "ready": "output:up", "after": ["build"]},
        {"name": "test", "description": gate.command, "after": ["db"]},
        cwd=mur.project,
    )
    expect(page.get_by_role("region", name="Running")).to_contain_text("build, db, test")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(job_rows(page).locator(".tag")).to_have_text(["service, ready", "after build", "after db"])
    gate.open()
    expect(badge(page)).to_have_text("done")
    starts = [row.locator(".bar").first.bounding_box()["x"] for row in job_rows(page).all()]
    assert starts[0] < starts[1] < starts[2]
    expect(job_rows(page).first.locator(".memory")).to_have_text(re.compile("iB"))
    for key in ("j", "j", "j", "k", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading")).to_have_text("db")
    page.reload()
    expect(log_lines(page)).to_have_text(["up"])
    page.keyboard.press("u")
    expect(fact(page, "Run")).to_have_text(run_id)
    page.keyboard.press("/")
    page.keyboard.type("sleep")
    expect(job_rows(page)).to_have_count(1)
    page.go_back()
    expect(page.get_by_role("heading")).to_have_text("db")
    visit("runs/absent")
    expect(page.locator("main")).to_contain_text("no run recorded with id 'absent'")


def test_a_fleet_with_its_rounds_channel_budget_and_changes(mur, server, model, page, visit):
    model.install(mur, **BILLED)
    model.script(call("post_message", text="Halfway."), "First try.", [SILENCE])
    mur.agent("worker")
    loop = {"done_when": "command:echo checked >> notes; false"}
    fleet = mur.fleet(members=["worker"], goal="Mend it.", loop=loop, limits={"cost_usd": 5})
    project = mur.repository({"notes": ""})
    run_id = server.call("fleet_run", fleet=fleet, cwd=str(project), isolation="worktree")["run_id"]
    visit(f"runs/{run_id}")
    expect(page.locator(".round")).to_have_text(["Round 1", "Round 2"])
    expect(fact(page, "Budget")).to_have_text("$4.78 left of $5.00")
    expect(fact(page, "Deadline")).to_contain_text("left")
    expect(job_rows(page).first.locator(".cost")).to_have_text("$0.22")
    page.get_by_role("link", name="Channel").click()
    expect(page.get_by_role("list", name="Channel")).to_contain_text("Halfway.")
    confirm(page, "Cancel run")
    page.get_by_role("main").get_by_role("link", name="Changes", exact=True).click()
    expect(page.locator(".log-line.added")).to_have_text(["+checked"])
    confirm(page, "Apply")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert (project / "notes").read_text() == "checked\n"
    visit(f"runs/{run_id}/jobs/-1")
    expect(fact(page, "Exit code")).to_have_text("1")


def test_a_dead_server_and_a_lost_connection(mur, server_process, page, site, visit):
    run_id = server_process.start("test -e again || { echo begun; sleep 600; }", cwd=mur.project)
    until(lambda: server_process.output(run_id))
    server_process.kill()
    expect(page.get_by_role("region", name="Needs you")).to_contain_text("its server is gone")
    visit(f"runs/{run_id}")
    expect(badge(page)).to_have_text("server gone")
    expect(job_rows(page).get_by_role("img")).to_have_accessible_name("server gone")
    (mur.project / "again").touch()
    confirm(page, "Resume")
    expect(badge(page)).to_have_text("done")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_empty()
    site.process.send_signal(signal.SIGINT)
    assert site.process.wait() == 0
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    expect(job_rows(page)).to_have_count(1)
    Site(mur, "--no-open", "--port", urlsplit(site.root).port)
    expect(page.get_by_role("alert")).to_contain_text("This page is locked")


def test_the_standing_servers_file_opens_its_page(mur, page):
    mur.popen("serve", "--http", "--port", 0).stderr.readline()
    site = Site(mur, "--standing", "--no-open")
    page.goto(site.root)
    expect(page.get_by_role("heading")).to_have_text("This page is locked")
    (launcher,) = mur.home.glob("mcp/page-*.html")
    page.goto(launcher.as_uri(), wait_until="commit")
    expect(page.get_by_role("heading")).to_have_text("No runs yet")


def test_hostile_text_stays_text_and_fits_a_side_panel(mur, server, model, page, visit):
    page.set_viewport_size({"width": 320, "height": 700})
    wide = HOSTILE + "W" * 300
    terminal_codes = "\x1b]8;;http://site.invalid\x1b\\link\x1b]8;;\x1b\\\x1b[2J\x1b[" + "9" * 5000 + "m"
    project = mur.repository({"text": f"{wide}\n{terminal_codes}\n"})
    file_name = "<img src=x onerror=alert(1)>"
    task = f"cat text; cp text '{file_name}'; false # {wide}"
    commands = server.run(task, task, cwd=project, isolation="copy")["run_id"]
    model.script(call(HOSTILE, **{HOSTILE: wide}), call("request_input", prompt=wide))
    agent = server.run(wide, agent=mur.agent())["run_id"]
    for address, shown in {
        "": SHOWN,
        f"runs/{commands}": SHOWN,
        f"runs/{commands}/compare": file_name,
        f"runs/{commands}/jobs/0?tab=changes": "+<img src=x onerror=alert(1)>",
        f"runs/{agent}": SHOWN,
        "changes": file_name,
        f"runs/{agent}/jobs/0": "Turn 2",
        f"runs/{agent}/jobs/0?tab=trace": json.dumps(HOSTILE),
        f"runs/{commands}/jobs/0?find=<img": "1 of 1",
    }.items():
        visit(address)
        expect(page.locator("main")).to_contain_text(shown)
        assert page.locator("main :is(img, b, script, a:not([href^='#/']))").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(log_lines(page)).to_have_text([SHOWN + "W" * 300, "link"])


def test_the_theme_follows_the_system(page, visit):
    for scheme, ground in (("light", "rgb(246, 247, 249)"), ("dark", "rgb(16, 19, 24)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", ground)


def test_a_log_is_followed_coloured_scrolled_and_searched(mur, server, page, visit):
    first, second = Gate(mur.project, "first"), Gate(mur.project, "second")
    task = rf"printf '10%%\r99%%\n\e[1;31mr\e[0med\n'; {first.command}; seq 3000; {second.command}; echo end"
    visit(f"runs/{server.start(task, cwd=mur.project)}/jobs/0")
    expect(log_lines(page)).to_have_text(["99%", "red"])
    expect(page.locator(".log-line .bold")).to_have_css("color", re.compile(r"oklch\(0.45 0.1\d+ 2\d"))
    first.open()
    expect(page.locator("[data-number='3002']")).to_be_in_viewport()
    page.locator(".log-lines").hover()
    page.mouse.wheel(0, -100_000)
    expect(button(page, "Follow")).to_have_attribute("aria-pressed", "false")
    expect(log_lines(page)).to_have_count(800)
    second.open()
    expect(badge(page)).to_have_text("done")
    expect(page.locator("[data-number='2604']")).to_be_in_viewport()
    page.get_by_label("Search the output").fill("RED")
    expect(page.locator("mark")).to_have_text(["r", "ed"])
    page.get_by_label("Search the output").fill("777")
    expect(page.locator(".log-line[aria-current]")).to_have_text("777")
    page.keyboard.press("Enter")
    expect(page.locator(".log-line[aria-current]")).to_have_text("1777")
    expect(page.locator(".log-line[aria-current]")).to_be_in_viewport()
    expect(page.locator(".log").get_by_role("status")).to_have_text("2 of 3")
    button(page, "Follow").click()
    expect(log_lines(page).last).to_have_text("end")
    expect(log_lines(page).last).to_be_in_viewport()
