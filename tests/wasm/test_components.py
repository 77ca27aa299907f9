"""Components written in WAT, native tools and the artifact store."""

import json
import re
import stat
import time
import zipfile

import pytest
from wasmtime import wat2wasm

from tests.support.components import BALLOON, SPIN, lone_tool, place, wat_tool
from tests.support.model import call
from tests.support.mur import REPOSITORY, trace

UNKNOWN = '(import "acme:db/query@1.0.0" (instance (export "ask" (func))))'
SCHEMA = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "required": ["n"],
    "$defs": {"n": {"type": ["integer", "null"]}},
}


def test_the_bundled_tool_is_built_from_its_source_and_counts(server):
    folder = REPOSITORY / "capsules/wordcount"
    assert (folder / "capsule.wasm").read_bytes() == wat2wasm((folder / "capsule.wat").read_text())
    counted = json.loads(server.job("héllo  big\nworld " * 5000, agent="wordcount")["output"])
    assert counted == {"lines": 5001, "words": 15_000, "characters": 85_000, "bytes": 90_000}


def test_each_limit_is_named_and_distinct_from_a_crash(server, mur):
    for guest, limits, expected in [
        (
            wat_tool(BALLOON),
            {"memory_bytes": "4MiB"},
            "E-RUN-001.*memory_bytes is 4194304, and it tried to reach 4259840",
        ),
        (
            wat_tool(instances=2),
            {"memory_bytes": 150_000},
            "memory_bytes is 150000, and it tried to reach 196608",
        ),
        (
            wat_tool(fields="(table 200000 funcref)"),
            {},
            "table_elements is 100000, and it tried to reach 200000",
        ),
        (wat_tool(instances=5), {"instances": 3}, "instances is 3, and it tried to reach 4"),
        (wat_tool(SPIN), {"deadline_seconds": 0.2}, "E-RUN-001.*deadline_seconds is 0.2"),
        (
            wat_tool(fields=f"(func $s {SPIN}) (start $s)"),
            {"deadline_seconds": 0.2},
            "deadline_seconds is 0.2",
        ),
        (wat_tool("unreachable"), {}, "E-RUN-001.*crashed: .*unreachable"),
        (wat_tool("(call $deep)", "(func $deep (call $deep))"), {}, "crashed: .*stack"),
        (wat_tool(outer=UNKNOWN), {}, "E-RUN-002.*acme:db/query@1.0.0"),
        (wat_tool(outer=UNKNOWN.replace("acme:db", "wasi:db")), {}, "E-RUN-002.*wasi:db/query@1.0.0"),
        (wat_tool(export="murmur:tool/run@0.9.0"), {}, "does not export.*it exports murmur:tool/run@0.9.0"),
        (b"\0asm\1\0\0\0", {}, "did not compile"),
    ]:
        error = server.job("x", agent=lone_tool(mur, "t", guest, **limits))["error"]
        assert re.search(expected, error), error
        assert ("crashed" in error) == ("crashed" in expected), error


def test_32_concurrent_calls_are_each_blamed_correctly(server, mur):
    kinds = {
        lone_tool(mur, "late", wat_tool(SPIN), deadline_seconds=1): "deadline_seconds is 1,",
        lone_tool(mur, "later", wat_tool(SPIN), deadline_seconds=2): "deadline_seconds is 2,",
        lone_tool(mur, "cancelled", wat_tool(SPIN)): "stopped at cancelled",
        lone_tool(mur, "fat", wat_tool(BALLOON), memory_bytes="8MiB"): "memory_bytes",
        lone_tool(mur, "broken", wat_tool("unreachable")): "crashed",
        lone_tool(mur, "fine", wat_tool()): "✓ done",
    }
    names = [list(kinds)[n % len(kinds)] for n in range(32)]
    run_id = server.start(
        *({"description": f"job {n}", "agent": name} for n, name in enumerate(names)), max_concurrency=32
    )
    while server.status(run_id)["counts"].get("failed", 0) < 16:
        started = time.monotonic()
        server.status(run_id, wait_seconds=0.05)
        assert time.monotonic() - started < 2
    for n in (n for n, name in enumerate(names) if name == "cancelled"):
        server.call("mur_job_cancel", run_id=run_id, job=n)
    server.wait(run_id)
    for job in server.all_jobs(run_id):
        assert kinds[job["agent"]] in job.get("settlement", "✓ done")
        assert job["output"] == (f"job {job['job']}" if job["agent"] == "fine" else "")


def zipped(folder, files):
    with zipfile.ZipFile(path := folder / "a.mur.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_an_installed_tool_serves_a_client_and_an_agent(server, mur, model):
    manifest = json.dumps(
        {"name": "acme/echo", "version": "1.2.0", "runtime": "wasm", "input_schema": json.dumps(SCHEMA)}
    )
    mur.cli("install", zipped(mur.folder, {"murmur.yaml": manifest, "x.wasm": wat_tool()}))
    tool = next(
        tool for tool in server.portal.call(server.client.list_tools).tools if tool.name == "capsule_echo"
    )
    assert (tool.input_schema["properties"]["n"], tool.input_schema["required"]) == (
        {"type": "integer"},
        ["n"],
    )
    assert server.call("capsule_echo", n=3, wait_seconds=30)["jobs"][0]["output"] == '{"n": 3}'
    assert "not of type 'integer'" in server.error("capsule_echo", n="three")
    model.script(call("echo", n=4), lambda asked: asked.last)
    agent = mur.agent(capabilities={}, artifacts=[{"name": "acme/echo", "version": "1.2.0"}])
    assert server.job("go", agent=agent)["output"] == '{"n": 4}'
    missing = mur.agent(artifacts=[{"name": "acme/echo", "version": "2.0.0"}])
    assert "E-RUN-008" in server.error("parallel_jobs", jobs=[{"description": "go"}], agent=missing)
    assert len(list(mur.home.glob("mcp/compiled/*"))) == 1


def test_unpacking_is_bounded_and_stays_in_its_folder(mur):
    good = {"murmur.yaml": "{name: a, version: '1', runtime: tool}", "a.wasm": wat_tool()}
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for files, expected in [
        (good | {"../../../../escaped": "x"}, "leaves its folder"),
        (good | {link: "/etc"}, "a link"),
        (good | {"big": bytes(501 << 20)}, "too large"),
        (good | {"murmur.yaml": "{name: ../a, version: '1'}"}, "E-MAN-003"),
        ({"a.wasm": b""}, "no murmur.yaml"),
    ]:
        assert expected in mur.cli("install", zipped(mur.folder, files), code=2)
    assert "cannot be unpacked" in mur.cli("install", mur.write("junk.mur.zip", "junk"), code=2)
    assert not [path for path in mur.folder.rglob("*") if path.name in ("escaped", "a.wasm")]
    place(mur, "source/a", wat_tool(), runtime="tool")
    assert mur.cli("install", mur.home / "source/a", "--json")["name"] == "a"


def test_a_hook_of_another_version_is_refused_by_name(server, mur):
    place(mur, "capsules/c/h", wat_tool(export="murmur:hook/lifecycle@0.8.0"), runtime="hook")
    mur.capsule(
        "c",
        capabilities={"shell": {"allow": ["bash"]}},
        artifacts=[{"name": "h", "runtime": "hook", "source": "h"}],
    )
    assert "murmur:hook/lifecycle@0.8.0" in server.error(
        "parallel_jobs", jobs=[{"description": "true"}], agent="c"
    )


@pytest.mark.needs("cgroup", "files")
def test_a_native_tool_runs_in_the_jobs_cgroup_and_confinement(server, mur, model):
    mur.write("capsules/agent/n/murmur.yaml", {"name": "n", "version": "1", "implementation": "native"})
    look = f"cat; cat /proc/self/cgroup; ulimit -Hn; touch {mur.folder}/outside; exit 0"
    program = mur.write("capsules/agent/n/bin/n", f"#!/bin/sh\n{look}")
    program.chmod(0o755)
    model.script(call("n", a=1), lambda asked: asked.last)
    agent = mur.agent(
        capabilities={"resources": {"max_open_files": 55}}, artifacts=[{"name": "n", "source": "n"}]
    )
    output = server.job("go", agent=agent)["output"]
    assert output.startswith('{"data": "{\\"a\\": 1}", "log_path": null}')
    assert "/job-" in output
    assert output.endswith("\n55\n")
    assert not (mur.folder / "outside").exists()
    program.write_text("""#!/bin/sh\necho '{"status": "odd", "data": {"x": 1}}'""")
    model.script(call("n"), lambda asked: asked.last)
    job = server.job("go", agent=agent)
    assert job["output"] == 'n reported error: {"x": 1}'
    assert trace(job, "tool_call")[0]["status"] == "error"
