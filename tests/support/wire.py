"""A bare JSON-RPC client, for when a test or a benchmark must hold the server's pipes itself."""

import itertools
import json
import subprocess

from tests.support.mur import PROGRAM


class Wire:
    def __init__(self, env, program=PROGRAM, stderr=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self.process = subprocess.Popen(program, env=env, cwd="/", **pipes)
        self._ids = itertools.count()
        self.greet()

    def greet(self):
        client = {"name": "wire", "version": "1"}
        self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self.send({"method": "notifications/initialized"})

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.__exit__(*failure)

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def post(self, method, **params):
        self.send({"id": (number := next(self._ids)), "method": method, "params": params})
        return number

    def receive(self, number):
        for line in self.process.stdout:
            if (message := json.loads(line)).get("id") == number:
                return message.get("result") or message
        raise EOFError

    def request(self, method, **params):
        return self.receive(self.post(method, **params))

    def call(self, tool, **arguments):
        result = self.request("tools/call", name=tool, arguments=arguments)
        if result.get("isError") or "error" in result:
            raise RuntimeError(result)
        return result.get("structuredContent") or result

    def start(self, tasks, **options):
        return self.call("parallel_jobs", jobs=[{"description": task} for task in tasks], **options)["run_id"]

    def wait(self, run_id):
        while True:
            status = self.call("mur_job_status", run_id=run_id, wait_seconds=45)
            if status["state"] != "running" or status["liveness"] == "dead":
                return status
