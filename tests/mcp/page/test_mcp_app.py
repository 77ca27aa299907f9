"""The page as an MCP App, through a real client. tests/page shows it in a host."""

import subprocess
import sys

import pytest

from tests.support.page import SHOWS_APPS, waits_for_approval

ERAS = pytest.mark.parametrize("mode", ["legacy", "auto"])


def tools_of(server):
    return {tool.name: tool for tool in server.portal.call(server.client.list_tools).tools}


def ask(server, op, **fields):
    return server.raw("mur_page", {"op": op, **fields})


@ERAS
def test_a_host_of_apps_gets_the_page_and_its_tool(mur, mode):
    server = mur.serve(mode=mode, extensions=SHOWS_APPS)
    tools = tools_of(server)
    assert tools["mur_page"].meta == {"ui": {"visibility": ["app"]}}
    (uri,) = {tools[name].meta["ui"]["resourceUri"] for name in ("parallel_jobs", "fleet_run")}
    (document,) = server.portal.call(server.client.read_resource, uri).contents
    assert document.mime_type == "text/html;profile=mcp-app"
    assert "<link" not in document.text
    assert '<script type="module">' in document.text
    run_id = server.run("true")["run_id"]
    assert [run["run_id"] for run in ask(server, "runs").structured_content["runs"]] == [run_id]


@ERAS
def test_any_other_client_has_no_such_tool(mur, mode):
    server = mur.serve(mode=mode)
    assert "mur_page" not in tools_of(server)
    assert "no tool named" in server.error("mur_page", op="runs")


def test_the_app_approves_only_where_the_model_may(mur, model):
    server = mur.serve(extensions=SHOWS_APPS)
    run = waits_for_approval(mur, server, model, "file")
    shown = ask(server, "run", run=run).structured_content
    assert not shown["may_approve"]
    answer = {"run": run, "job": 0, "question": shown["run"]["questions"][0]["id"], "approved": True}
    assert server.error("mur_page", op="answer", **answer).startswith("not authorized:")
    refusal = server.error("mur_page", op="resume", run=run, job=0, attempt=1, message="approve")
    assert refusal.startswith("not authorized:")
    assert not (mur.project / "file").exists()
    mur.configure(parallel_jobs={"allow_yes": True})
    assert not ask(server, "answer", **answer).is_error
    assert server.wait(run)["state"] == "done"
    assert (mur.project / "file").exists()


def test_a_server_starts_without_loading_the_page():
    code = "import sys, mur_mcp.mcp.lifetime; print(*(m for m in sys.modules if '.page' in m))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "mur_mcp.mcp.page_app\n"
