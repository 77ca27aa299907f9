"""A guest that runs whatever Python a test gives it, and answers with the value of `result`."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from wit_world.exports import lifecycle
from wit_world.exports import murmur_tool_run as tool
from wit_world.imports import invoke, outgoing_handler, run, task, types


def get(url, **headers):
    parts = urlsplit(url)
    request = types.OutgoingRequest(types.Fields.from_list([(k, v.encode()) for k, v in headers.items()]))
    request.set_scheme(types.Scheme_Https() if parts.scheme == "https" else types.Scheme_Http())
    request.set_authority(parts.netloc)
    request.set_path_with_query(parts.path)
    future = outgoing_handler.handle(request, None)
    with future.subscribe() as arrival:
        arrival.block()
    response, content = future.get().value.value, b""
    with response.consume() as body, body.stream() as stream, suppress(Exception):
        while True:
            content += stream.blocking_read(65536)
    return f"{response.status()} {content.decode()}"


def execute(code, **names):
    names |= {
        "os": os,
        "get": get,
        "socket": socket,
        "time": time,
        "Path": Path,
        "ask": task.request_input,
        "hook": lifecycle,
    }
    names["invoke"] = lambda name, data: invoke.invoke(name, run.ToolInput(data, None))
    exec(code, names)
    return names.get("result")


def attempt(code):
    try:
        return str(execute(code))
    except Exception as error:
        return f"{type(error).__name__}: {error} {getattr(error, 'value', '')}"


class MurmurToolRun:
    def run(self, given):
        code = json.loads(given.data)["code"] if given.data.startswith("{") else given.data
        return tool.ToolResult(tool.Status.PASSED, None, attempt(code), None, False, [], [])


class MurmurCapsuleRun:
    def run(self):
        answer = attempt(Path("task.md").read_text())
        Path("out/result.txt").write_text(answer)


class Lifecycle:
    def __getattr__(self, name):
        def handle(event):
            print(name, event, dict(os.environ), flush=True)
            return (
                execute(os.environ.get("HOOK_CODE", ""), name=name, event=event)
                or lifecycle.HookOutput_None_()
            )

        return handle
