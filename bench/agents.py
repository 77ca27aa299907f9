"""1,000 agents that each stream 20 chunks a second."""

import asyncio
import multiprocessing
import resource
import socket
import time

from bench.measuring import finish, megabytes, new_home, p99, timed, under, warm_server
from tests.support.model import delta, sse
from tests.support.mur import until

AGENTS, RATE, SECONDS = 1000, 20, 20
WORD, OUTPUTS = "word ", "mcp/runs/*/*/out/result.txt"


def _framed(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def _serve_model(listener, agents, streaming_now, finished):
    """One loop feeds every stream, so that the model takes little of the machine from the server."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    word, end = _framed(sse(delta(content=WORD))), _framed(sse(delta("stop"))) + _framed(b"")
    writers = []

    async def accept(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: "
            b"chunked\r\nConnection: close\r\n\r\n" + word
        )
        if b"warm up" in body:
            writer.write(end)
            writer.close()
        else:
            writers.append(writer)
            streaming_now.value = len(writers)

    async def serve():
        await asyncio.start_server(accept, sock=listener, backlog=agents)
        while len(writers) < agents:
            await asyncio.sleep(0.01)
        due = time.monotonic()
        while not finished.is_set():
            for writer in writers:
                if not writer.is_closing():
                    writer.write(word)
            await asyncio.sleep((due := due + 1 / RATE) - time.monotonic())
        for writer in writers:
            writer.write(end)
            writer.close()
        await asyncio.Event().wait()

    asyncio.run(serve())


def streaming(agents=AGENTS, seconds=SECONDS):
    listener, context = socket.create_server(("127.0.0.1", 0)), multiprocessing.get_context("fork")
    streaming_now, finished = context.Value("i"), context.Event()
    model = context.Process(
        target=_serve_model, args=[listener, agents, streaming_now, finished], daemon=True
    )
    model.start()
    with new_home() as mur:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        mur.write("models.yaml", {"models": {"m": {"provider": "local", "model": "m", "base_url": url}}})
        mur.configure(default_model="m", runs={"max_concurrent_jobs": agents})
        with warm_server(mur) as wire:
            finish(wire, ["warm up"], agent="coder")
            before, earlier = megabytes(wire), set(mur.home.glob(OUTPUTS))
            run_id, times = wire.start(["go"] * agents, agent="coder", max_concurrency=agents), []
            until(lambda: streaming_now.value == agents, seconds=120)
            outputs = list(set(mur.home.glob(OUTPUTS)) - earlier)
            sizes, started = [file.stat().st_size for file in outputs], time.monotonic()
            while time.monotonic() - started < seconds:
                times.append(timed(wire.call, "mur_job_status", run_id=run_id))
                time.sleep(0.02)
            written = min(file.stat().st_size - size for file, size in zip(outputs, sizes, strict=True))
            behind = max(0, time.monotonic() - started - written / len(WORD) / RATE)
            grown = megabytes(wire) - before
            finished.set()
            assert wire.wait(run_id)["counts"] == {"done": agents}
    model.kill()
    yield under(f"{agents:,} streaming agents: status, p99", p99(times), 0.1)
    yield under(f"{agents:,} streaming agents: memory for each", grown / agents, 1, "MB")
    # A server that fell behind the streams could answer status quickly for that very reason.
    yield under(f"{agents:,} streaming agents: the most that one fell behind", behind, 2)
