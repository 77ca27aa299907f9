"""The proxy and the gateway, each against a direct connection to loopback."""

import socket
import time
from functools import partial
from statistics import median

from bench.measuring import against, finish, megabytes, new_home, p99, timed, under, warm_server
from tests.support.network import Site

SIZE_MIB = 1024
ROUNDS, REQUESTS, STREAMS = 5, 300, 100
RATE, STREAM_SECS = 20, 15


def _curl(url, *options):
    return f"curl -sSf {' '.join(options)} -o /dev/null -w '%{{size_download}} %{{time_total}}' '{url}'"


def _seconds(status):
    size, seconds = status["jobs"][0]["output"].split()
    assert int(size) == SIZE_MIB << 20, status
    return float(seconds)


def _status_times(wire, run_id, memory):
    """Of status calls for as long as the run lasts, by when each was made."""
    times, states = {}, []
    while states[-1:] in ([], ["running"]):
        asked = time.perf_counter()
        times[asked] = timed(lambda: states.append(wire.call("mur_job_status", run_id=run_id)["state"]))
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
    yield against(
        work, p99(waits["CONNECT"].values()), p99(waits["direct"].values()), "beside direct ones", None
    )


def _streaming(begun, ended, connection):
    """One chunk for /first, and else a chunk at each beat, as a model sends them."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    beats = 1 if b"/first" in connection.recv(65536) else RATE * STREAM_SECS
    begun += [time.perf_counter()] * (beats > 1)
    connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
    for _ in range(beats):
        connection.sendall(b"c\r\ndata: word\n\n\r\n")
        time.sleep((beats > 1) / RATE)
    ended += [time.perf_counter()] * (beats > 1)
    connection.sendall(b"0\r\n\r\n")


def gateway():
    def first_byte(base):
        times = f"curl -sSf {key} -o /dev/null -w '%{{time_starttransfer}}\\n' {base}/first?[1-{REQUESTS}]"
        status = finish(
            wire, [f"set -o pipefail; {times} | sort -n | sed -n {REQUESTS // 2}p"], agent=capsule
        )
        return float(status["jobs"][0]["output"])

    begun, ended = [], []
    with new_home() as mur:
        mur.env["ACME_KEY"], key = "a-made-up-key-of-the-usual-length", '-H "Authorization: $ACME_KEY"'
        url = f"http://127.0.0.1:{Site(mur.stack, partial(_streaming, begun, ended)).port}"
        secret = {"env": "ACME_KEY", "url": url, "url_env": "ACME_URL"}
        capsule = mur.shell(network={"allow": ["*"]}, secrets=[secret])
        with warm_server(mur) as wire:
            added = median(first_byte("$ACME_URL") - first_byte(url) for _ in range(ROUNDS))
            whole = f"test $(curl -sSfN {key} $ACME_URL/stream | grep -c word) = {RATE * STREAM_SECS}"
            run_id = wire.start([whole] * STREAMS, agent=capsule, max_concurrency=STREAMS)
            waits = _status_times(wire, run_id, [])
            assert wire.wait(run_id)["counts"] == {"done": STREAMS}
    yield under("what the gateway adds to the first byte, p50", added, 0.005)
    at_once = p99([taken for asked, taken in waits.items() if max(begun) < asked < min(ended)])
    yield under(f"status beside {STREAMS} streams through the gateway, p99", at_once, 0.1)
    yield against(
        "the same, with the start and end of their jobs", p99(waits.values()), at_once, "without", None
    )
