"""Changes, grants and services, on the standing server's page and inside a host of MCP Apps."""

import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect

from tests.page.finding import badge, button, change_state, confirm, notice
from tests.support.page import Site
from tests.support.standing import stand

pytestmark = pytest.mark.page


@pytest.fixture(params=["standing", "host"])
def seen(request, mur, page):
    """The page, the server whose runs it shows, and whether it has a person's authority."""
    (user := mur.folder / "user").mkdir()
    mur.env["HOME"] = str(user)
    if request.param == "host":
        host = request.getfixturevalue("host")
        host.show("parallel_jobs", jobs=[{"description": "true"}])
        expect(badge(host.app)).to_have_text("done")
        return SimpleNamespace(app=host.app, server=host.server, by_person=False)
    stand(mur)
    page.goto(Site(mur, "--standing", "--no-open").url)
    return SimpleNamespace(app=page, server=mur.serve(), by_person=True)


def section(app, name):
    app.get_by_label("Sections").get_by_role("link", name=name).click()


def open_run(app, run_id):
    section(app, "Runs")
    app.locator("a.run", has_text=run_id).click()


def test_the_command_that_broke_something_is_found_and_taken_back(mur, seen):
    app, server, project = seen.app, seen.server, mur.repository({"a": "a\n", "b": "b\n"})
    for task in ("echo new > c", "rm a b", "true"):
        server.run(task, cwd=project)
    run_id = server.run("echo 1 > kept", "echo 2 > unwanted", cwd=project, isolation="copy")["run_id"]
    section(app, "Runs")
    app.get_by_role("link", name="2 change sets not applied").click()
    sets = app.locator(".change")
    expect(sets).to_have_count(2)
    button(sets.filter(has_text="kept"), "Apply…").click()
    button(app, "Apply").click()
    expect(sets).to_have_count(1)
    assert (project / "kept").read_text() == "1\n"
    if seen.by_person:
        confirm(app, "Discard")
        expect(app.get_by_text("Nothing waits to be applied")).to_be_visible()
        assert "discarded" in server.error("mur_job_apply", run_id=run_id, job=1)
    else:
        expect(button(app, "Discard…")).to_have_count(0)
    app.get_by_label("States").get_by_role("link", name="All").click()
    expect(sets.locator(".name")).to_contain_text([">", ">", "rm a b", "echo new > c"])
    sets.get_by_role("link", name="rm a b").click()
    expect(change_state(app)).to_have_text("applied")
    app.get_by_label("Choose b").check()
    confirm(app, "Undo 1 file")
    expect(change_state(app)).to_have_text("partly applied")
    assert sorted(file.name for file in project.glob("[a-z]*")) == ["b", "c", "kept"]
    confirm(app, "Undo")
    expect(change_state(app)).to_have_text("undone")
    assert (project / "a").read_text() == "a\n"
    confirm(app, "Apply")
    expect(change_state(app)).to_have_text("applied")
    assert sorted(file.name for file in project.glob("[a-z]*")) == ["c", "kept"]


def test_a_grant_is_shown_approved_by_a_person_alone_and_revoked(mur, seen):
    app, server, secrets = seen.app, seen.server, Path(mur.env["HOME"]) / ".acme"
    secrets.mkdir(parents=True)
    (secrets / "key").write_text("canary")
    mur.configure(parallel_jobs={"allow_yes": True})

    def read():
        return server.run(f"cat {secrets}/key", cwd=mur.project, grants={"read": [str(secrets)]})

    run_id = read()["run_id"]
    open_run(app, run_id)
    expect(app.locator(".question")).to_contain_text(f"read {secrets} Jobs can read it")
    if seen.by_person:
        button(app, "Approve").click()
    else:
        expect(button(app, "Approve")).to_have_count(0)
        assert mur.popen("approve", run_id).wait() == 0
    expect(badge(app)).to_have_text("done")
    assert server.output(run_id) == "canary"
    assert read()["state"] == "done"
    section(app, "Grants")
    expect(app.get_by_role("region", name=str(mur.project))).to_contain_text(str(secrets))
    if seen.by_person:
        confirm(app, "Revoke")
        expect(app.get_by_text("No grant is remembered")).to_be_visible()
        assert read()["state"] == "blocked"
    else:
        expect(button(app, "Revoke…")).to_have_count(0)


def test_a_service_shows_its_address_and_time_left_and_is_restarted(mur, page, seen):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    task = "echo >> starts; until test -e go; do sleep 0.1; done"
    task += f"; {sys.executable} -m http.server -b 127.0.0.1 {port}"
    app = seen.app
    run_id = seen.server.start(
        {"name": "web", "description": task, "ready": f"port:{port}"}, cwd=mur.project, deadline="30m"
    )
    open_run(app, run_id)
    service = app.get_by_role("region", name="Service web")
    expect(service).to_contain_text(f"not ready: it waits for port:{port}")
    (mur.project / "go").touch()
    expect(service.get_by_role("img")).to_have_accessible_name("ready")
    expect(service).to_contain_text("29m")
    url = service.locator("a[target]").text_content()
    if not seen.by_person:
        service.locator("a[target]").click()
        assert page.wait_for_function("window.opened").json_value() == url
    confirm(app, "Restart")
    expect(notice(app)).to_contain_text("Restarting job 0 (web)")
    expect(app.locator("a.job")).to_contain_text("2 attempts")
    expect(service.get_by_role("img")).to_have_accessible_name("ready")
    expect(service.locator("a[target]")).to_have_text(url)
    assert httpx2.get(f"{url}/starts", trust_env=False).text == "\n\n"
