import functools
import gc
import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
from jsonschema import Draft202012Validator

from tests.support.model import ScriptedModel
from tests.support.mur import PROGRAM, Mur, Preloaded


def pytest_addoption(parser):
    parser.addoption(
        "--preloaded", action="store_true", help="fork the program from a process that has done its imports"
    )
    parser.addoption("--needs-met", action="store_true", help="leave out the tests that this user would skip")


@functools.cache
def host_findings():
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [*PROGRAM, "doctor", "--json"], env=os.environ | {"MUR_HOME": home}, capture_output=True
        )
    return {finding["topic"]: finding for finding in json.loads(done.stdout)["findings"]}


@pytest.fixture(scope="session", autouse=True)
def _check_each_schema_once():
    """Each new client checks the same output schemas again, which costs more than its server does."""
    check = Draft202012Validator.check_schema
    check_text = functools.cache(lambda text: check(json.loads(text)))

    def check_once(schema, **options):
        return check(schema, **options) if options else check_text(json.dumps(schema))

    with mock.patch.object(Draft202012Validator, "check_schema", staticmethod(check_once)):
        # As in a server: what was imported lives for ever, and most of the rest dies young.
        gc.freeze()
        gc.set_threshold(20_000)
        yield


def unmet_need(item):
    for topic in (topic for mark in item.iter_markers("needs") for topic in mark.args):
        if topic == "root":
            if os.geteuid():
                return "only root can set this test up"
        elif not (finding := host_findings().get(topic) or host_findings()["cgroup"])["enforced"]:
            return f"this host does not enforce {topic}: {finding['detail']}"
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("needs_met"):
        items[:] = [item for item in items if not unmet_need(item)]


def pytest_runtest_setup(item):
    if reason := unmet_need(item):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def preloaded(request):
    with ExitStack() as stack:
        yield Preloaded(stack) if request.config.getoption("preloaded") else None


@pytest.fixture
def mur(tmp_path, preloaded):
    made = Mur(tmp_path, preloaded)
    if not host_findings()["cgroup"]["enforced"]:
        made.configure(host={"allow_no_cgroup": True})
    held = psutil.Process().num_fds()
    with made.stack:
        yield made
    # A leak would otherwise fail a far later test. A few are opened once, and last for the process.
    assert psutil.Process().num_fds() < held + 100, "a server left descriptors open"


@pytest.fixture
def server(mur):
    return mur.serve()


@pytest.fixture
def server_process(mur):
    return mur.serve_process()


@pytest.fixture
def model(mur):
    scripted = ScriptedModel()
    scripted.install(mur)
    yield scripted
    scripted.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("MUR_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report
