"""The page's guards and its API, over HTTP. tests/page drives it in a browser."""

import os
import stat
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest

from tests.support.mur import PROGRAM, until
from tests.support.page import Site, waits_for_approval

RUNS = {"op": "runs"}


def get(url, **headers):
    return httpx2.get(url, headers=headers, trust_env=False)


def text_of(window):
    return ["".join(span["text"] for span in line["spans"]) for line in window["lines"]]


def test_the_token_the_host_the_origin_and_the_size_are_checked(mur):
    site = Site(mur)
    own = site.root.removesuffix("/ui/")
    assert site.post(RUNS, Origin=own).status_code == 200
    assert site.post(RUNS, Authorization="").status_code == 401
    assert site.post(RUNS, Authorization=f"Bearer {site.token}x").status_code == 401
    assert site.post(RUNS, Host="site.invalid").status_code == 421
    assert get(site.root, Host="site.invalid").status_code == 421
    for origin in ("http://site.invalid", "http://127.0.0.1:1", "null"):
        assert site.post(RUNS, Origin=origin).status_code == 403
    assert site.post(RUNS | {"find": "x" * (1 << 20)}).status_code == 413
    assert get(f"{site.root}..%2Fweb.py").status_code == 404
    page = get(site.root)
    assert site.token not in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    assert "set-cookie" not in page.headers
    for bad in ([], {"op": "fly"}, {"op": "run"}, {"op": "runs", "before": -1}, RUNS | {"extra": 1}):
        assert site.post(bad).json()["error"].startswith("error[E-ARG-001]")
    assert "no run recorded" in site.post({"op": "run", "run": "absent"}).json()["error"]
    assert "cannot listen" in mur.cli("ui", "--port", urlsplit(own).port, code=2)


@pytest.mark.needs("files")
def test_the_browser_is_given_a_file_that_no_job_can_read(mur, server):
    opened, browser = mur.folder / "opened", mur.folder / "browser"
    browser.write_text(f'#!/bin/sh\necho "$@" > {opened}.new; mv {opened}.new {opened}\n')
    browser.chmod(0o755)
    site = Site(mur, "--open", env={"BROWSER": str(browser)}, program=PROGRAM)
    until(opened.exists)
    assert site.token not in opened.read_text()
    launcher = Path(urlsplit(opened.read_text().strip()).path)
    assert site.url in launcher.read_text()
    assert stat.S_IMODE(launcher.stat().st_mode) == 0o600
    (mur.project / "control").write_text("readable")
    pid = site.process.pid
    fetch = (
        f"import urllib.request as r; print(r.build_opener(r.ProxyHandler({{}})).open('{site.root}').read())"
    )
    task = f'cat control {launcher} /proc/{pid}/cmdline /proc/{pid}/environ; {sys.executable} -c "{fetch}"'
    output = server.output(server.job(task, cwd=mur.project)["run_id"])
    assert "readable" in output
    assert "<title>mur-mcp</title>" in output
    assert site.token not in output


def test_the_standing_server_serves_it_under_a_token_of_its_own(mur):
    assert "no standing server" in mur.cli("ui", "--standing", code=2)
    # Not a preloaded one, which would outlive its stand-in by a moment.
    standing = mur.popen("serve", "--http", "--port", 0, program=PROGRAM)
    said = standing.stderr.readline() + standing.stderr.readline()
    site = Site(mur, "--standing", "--no-open")
    assert site.token not in said
    assert site.ask("runs")["runs"] == []
    models_token = (mur.home / "mcp/http-token").read_text().strip()
    assert site.post(RUNS, Authorization=f"Bearer {models_token}").status_code == 401
    assert get(site.root.replace("/ui/", "/mcp"), Authorization=f"Bearer {site.token}").status_code == 401
    standing.kill()
    standing.wait()
    (launcher,) = mur.home.glob("mcp/page-standing-*")
    with_reused_pid = launcher.name.replace(f"-{standing.pid}.html", f"-{os.getpid()}.html")
    launcher.with_name(with_reused_pid).write_text(launcher.read_text())
    assert "no standing server" in mur.cli("ui", "--standing", code=2)
    assert not list(mur.home.glob("mcp/page-*"))


def test_an_answer_is_for_the_question_that_was_shown(mur, server, model):
    site, run = Site(mur), waits_for_approval(mur, server, model, "first", "second")
    (question,) = site.ask("run", run=run)["run"]["questions"]
    answer = {"run": run, "job": 0, "question": question["id"], "approved": True}
    site.ask("answer", **answer)
    assert "second" in server.wait(run)["jobs"][0]["question"]
    assert "no longer open" in site.post({"op": "answer", **answer}).json()["error"]
    assert [file.name for file in mur.project.iterdir()] == ["first"]


def test_windows_cover_a_log_exactly_in_both_directions(mur, server):
    lines = [*map(str, range(1000)), "é€😀" * 30_000 + "needle" + "é" * 40_000, "", "last"]
    (mur.project / "log").write_text("\n".join(lines))
    site, name = (
        Site(mur),
        {"run": server.job("cat log", cwd=mur.project)["run_id"], "job": 0, "what": "output"},
    )
    forwards, backwards = [site.ask("log", **name, start=0)], [site.ask("log", **name)]
    while forwards[-1]["end"] < forwards[-1]["size"]:
        forwards.append(site.ask("log", **name, start=forwards[-1]["end"]))
    while backwards[0]["start"]:
        backwards.insert(0, site.ask("log", **name, end=backwards[0]["start"]))
    for windows in (forwards, backwards):
        assert "".join(line for window in windows for line in text_of(window)) == "".join(lines)
        assert windows[-1]["lines"][-1]["number"] == len(lines)
    (offset,) = site.ask("search", **name, find="NEEDLE")["offsets"]
    assert "needle" in "".join(text_of(site.ask("log", **name, around=offset)))
    assert site.ask("log", **name, unless=forwards[0]["stamp"]) == {"unchanged": True}
