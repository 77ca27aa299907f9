import pytest
from playwright.sync_api import expect

from tests.page.hosting import Host
from tests.support.page import SHOWS_APPS, Site, chromium

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab. Its test fails on a script's error, a breach of the policy, or a request to another host."""
    faults = []
    with browser.new_context(viewport={"width": 1100, "height": 800}) as context:
        tab = context.new_page()
        tab.set_default_timeout(20_000)
        tab.on("pageerror", faults.append)
        tab.on("dialog", faults.append)
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        local = ("http://127.0.0.1:", "file:")
        tab.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        yield tab
    assert faults == []


@pytest.fixture
def site(mur):
    return Site(mur)


@pytest.fixture
def visit(page, site):
    page.goto(site.url)
    return lambda address: page.goto(f"{site.root}#/{address}")


@pytest.fixture
def host(mur, page):
    return Host(page, mur.serve_process(extensions=SHOWS_APPS))
