"""What a workflow costs its caller in bytes, and the server in time and memory."""

import json
import time

from bench.measuring import against, new_home, peak_megabytes, under, warm_server

_FAILING = (
    "for n in $(seq 40); do echo tests/test_$n.py ..........; done; "
    "echo 'E   sqlite3.OperationalError: no such table: users'; echo 1 failed in 0.$RANDOM s; exit 1"
)


def _size(value):
    return len(json.dumps(value))


def problems_reply():
    tasks = [_FAILING if n in (17, 90, 151) else "true" for n in range(200)]
    with new_home() as mur, warm_server(mur) as wire:
        run_id = wire.wait(wire.start(tasks, cwd=str(mur.project)))["run_id"]
        arguments = {"run_id": run_id, "show": "problems"}
        reply = wire.request("tools/call", name="mur_job_status", arguments=arguments)
    assert reply["structuredContent"]["jobs"][0]["alike"] == [90, 151], reply
    size = max(_size(reply["structuredContent"]), len(reply["content"][0]["text"].encode()))
    yield under("the reply for 200 jobs, of which 3 fail alike", size / 1000, 1.5, "KB")


def tool_sizes():
    with new_home() as mur, warm_server(mur) as wire:
        listed = wire.request("tools/list")
    yield under("`tools/list`", _size(listed) / 1000, 14, "KB")
    tools = [tool for tool in listed["tools"] if "capsule_" not in tool["name"]]
    size = _size([[tool["name"], tool["description"], tool["inputSchema"]] for tool in tools])
    yield under("names, descriptions and input schemas of the core tools", size / 1000, 7.5, "KB")


def _graph(shape, count):
    """The seconds that it takes, and the most memory that the server has held by its end."""
    jobs = [
        {"name": f"j{n}", "description": "true", "after": [f"j{n - 1 if shape == 'chain' else 0}"] * bool(n)}
        for n in range(count)
    ]
    with new_home() as mur, warm_server(mur) as wire:
        started = time.perf_counter()
        status = wire.wait(wire.call("parallel_jobs", jobs=jobs)["run_id"])
        seconds = time.perf_counter() - started
        assert status["counts"] == {"done": count}, status
        return seconds, peak_megabytes(wire)


def graph_scaling(count=10_000):
    for shape in ("chain", "fan"):
        small, large = _graph(shape, count // 10), _graph(shape, count)
        work, baseline = f"a {shape} of {count:,} jobs", f"{count // 10:,} jobs"
        yield against(work, large[0], small[0], baseline, 11)
        yield against(f"{work}, peak memory", large[1], small[1], baseline, 1.3, "MB")
