"""A 1 GB download from loopback, through the proxy and directly."""

from statistics import median

from bench.measuring import against, finish, megabytes, new_home, p99, timed, under, warm_server
from tests.support.network import Site

SIZE_MIB = 1024
ROUNDS = 5


def _curl(url, *options):
    return f"curl -sSf {' '.join(options)} -o /dev/null -w '%{{size_download}} %{{time_total}}' '{url}'"


def _seconds(status):
    size, seconds = status["jobs"][0]["output"].split()
    assert int(size) == SIZE_MIB << 20, status
    return float(seconds)


def _status_times(wire, run_id, memory):
    """Of status calls for as long as the run lasts."""
    times, states = [], []
    while states[-1:] in ([], ["running"]):
        times.append(timed(lambda: states.append(wire.call("mur_job_status", run_id=run_id)["state"])))
        memory.append(megabytes(wire))
    return times


def download():
    with new_home() as mur, warm_server(mur) as wire:
        port = Site(mur.stack).port
        url, listed = (
            f"http://127.0.0.1:{port}/megabytes?n=",
            mur.shell(network={"allow": [f"127.0.0.1:{port}"]}),
        )
        whole = f"{url}{SIZE_MIB}"
        ways = {
            "direct": (_curl(whole), "shell"),
            "CONNECT": (_curl(whole, "--proxytunnel"), listed),
            "plain HTTP": (_curl(whole), listed),
        }
        finish(wire, [_curl(f"{url}1")], agent=listed)
        times, before, memory = {way: [] for way in ways}, megabytes(wire), []
        for _ in range(ROUNDS):
            for way, (command, agent) in ways.items():
                times[way].append(_seconds(finish(wire, [command], agent=agent)))
        waits = {
            way: _status_times(wire, wire.start([ways[way][0]] * 4, agent=ways[way][1]), memory)
            for way in ("direct", "CONNECT")
        }
    direct = median(times.pop("direct"))
    for way, taken in times.items():
        yield against(f"1 GB through the proxy, {way}", median(taken), direct, "direct", 3)
    yield under("server memory added by those, at its peak", max(memory) - before, 10, "MB")
    work = "status beside four such downloads, p99"
    yield against(work, p99(waits["CONNECT"]), p99(waits["direct"]), "beside direct ones", None)
