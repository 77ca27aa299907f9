"""The page as an MCP App, in a host built on the official bridge, before a real server and client."""

import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, confirm, job_rows, log_lines, notice
from tests.support.model import call
from tests.support.mur import Gate

pytestmark = pytest.mark.page


def test_it_shows_the_calls_run_live_and_steers_it(mur, page, host):
    gate, app = Gate(mur.project), host.app
    tasks = [f"echo '</script><b>waiting'; {gate.command}; echo through", "test -e mended"]
    host.show("parallel_jobs", jobs=[{"description": task} for task in tasks], cwd=str(mur.project))
    expect(job_rows(app)).to_have_count(2)
    button(app, "Rerun failed").wait_for()
    (mur.project / "mended").touch()
    button(app, "Rerun failed").click()
    expect(job_rows(app).last.get_by_role("img")).to_have_accessible_name("done")
    job_rows(app).first.click()
    expect(log_lines(app)).to_have_text(["</script><b>waiting"])
    confirm(app, "Cancel job")
    expect(badge(app)).to_have_text("stopped")
    host.reload()
    confirm(app, "Resume")
    gate.open()
    expect(log_lines(app).last).to_have_text("through")
    assert 340 <= int(page.locator("iframe").get_attribute("height")) <= 600
    expect(app.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    page.evaluate("bridge.setHostContext({ theme: 'light' })")
    expect(app.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    assert page.evaluate("bridge.teardownResource({})") == {}


def test_it_answers_questions_but_does_not_approve(mur, model, host):
    model.script(call("request_input", prompt="Which file?"), call("write_file", path="f", content="x"))
    mur.agent("worker", entitlements={"tools": [{"pattern": "write_file", "policy": "ask"}]})
    app = host.app
    host.show("fleet_run", fleet=mur.fleet(members=["worker"]), goal="Write it.", cwd=str(mur.project))
    app.get_by_label("Your answer").fill("f")
    button(app, "Answer").click()
    expect(app.locator(".question")).to_contain_text("mur-mcp approve fleet-")
    expect(button(app, "Approve")).to_have_count(0)
    job_rows(app).click()
    expect(app.locator(".call summary")).to_contain_text(["Which file?"])


def test_a_refused_call_and_a_server_that_dies(host):
    host.show("parallel_jobs", jobs=[{"description": "true", "after": ["nothing"]}])
    expect(notice(host.app)).to_contain_text("nothing")
    host.show("parallel_jobs", jobs=[{"description": "sleep 600"}])
    expect(job_rows(host.app)).to_have_count(1)
    host.server.kill()
    expect(host.app.get_by_role("alert")).to_contain_text("Connection lost")
