"""256 agents that each stream 20 chunks a second."""

import asyncio
import multiprocessing
import socket
import time

from bench.measuring import finish, megabytes, new_home, p99, timed, under, warm_server
from tests.support.model import sse
from tests.support.mur import until

AGENTS, RATE, SECONDS = 256, 20, 20


def _framed(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def _serve_model(listener):
    async def reply(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: "
            b"chunked\r\nConnection: close\r\n\r\n"
        )
        chunk, started = sse({"choices": [{"index": 0, "delta": {"content": "word "}}]}), time.monotonic()
        for number in range(1 if b"warm up" in body else RATE * SECONDS):
            writer.write(_framed(chunk))
            await asyncio.sleep(started + (number + 1) / RATE - time.monotonic())
        writer.write(_framed(sse({"choices": [{"delta": {}, "finish_reason": "stop"}]})) + _framed(b""))
        writer.close()

    async def serve():
        await (await asyncio.start_server(reply, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve())


def streaming():
    listener = socket.create_server(("127.0.0.1", 0))
    model = multiprocessing.get_context("fork").Process(target=_serve_model, args=[listener], daemon=True)
    model.start()
    with new_home() as mur, warm_server(mur) as wire:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        mur.write("models.yaml", {"models": {"m": {"provider": "local", "model": "m", "base_url": url}}})
        mur.configure(default_model="m")
        finish(wire, ["warm up"], agent="coder")
        before, started = megabytes(wire), time.monotonic()
        run_id, times = wire.start(["go"] * AGENTS, agent="coder", max_concurrency=AGENTS), []
        until(
            lambda: (
                wire.call("mur_job_status", run_id=run_id, wait_seconds=0.1)["counts"] == {"running": AGENTS}
            )
        )
        all_started = time.monotonic()
        while time.monotonic() - started < SECONDS:
            times.append(timed(wire.call, "mur_job_status", run_id=run_id))
            time.sleep(0.02)
        grown = megabytes(wire) - before
        assert wire.wait(run_id)["counts"] == {"done": AGENTS}
        assert time.monotonic() - all_started < SECONDS + 2, "the server fell behind the streams"
    model.kill()
    yield under("256 streaming agents: status, p99", p99(times), 0.1)
    yield under("256 streaming agents: memory for each", grown / AGENTS, 1, "MB")
