"""A home of its own, real servers on it, and a real MCP client for each."""

import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from mur_mcp.cli import app as command_line
from mur_mcp.config.home import Home
from mur_mcp.mcp.app import MurServer
from mur_mcp.runs.supervisor import open_supervisor

PROGRAM = [sys.executable, "-m", "mur_mcp"]
REPOSITORY = Path(__file__).parents[2]
# Everything is tens of times slower in the emulated guest.
PATIENCE = 10 if os.environ.get("MUR_TEST_GUEST") else 1


def until(condition, seconds=20):
    """For what raises no event that a test could wait on, such as another process's death."""
    give_up = time.monotonic() + seconds * PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.005)
    return found


def processes_with(marker):
    found = psutil.process_iter(["cmdline", "status"])
    return [
        p for p in found if marker in (p.info["cmdline"] or ()) and p.info["status"] != psutil.STATUS_ZOMBIE
    ]


def is_fork_server(process):
    with suppress(psutil.Error):
        return "fork_server" in " ".join(process.cmdline())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def new_marker():
    """A sleep this long belongs to one test alone."""
    return f"600.{int.from_bytes(os.urandom(4))}"


def cgroups_left_by(pid):
    from mur_mcp.process.kernel import cgroups_of

    manager = f"/sys/fs/cgroup/user.slice/user-{os.getuid()}.slice/user@{os.getuid()}.service/app.slice"
    places = {*cgroups_of(os.getpid()).values(), manager}
    return [found for place in places for found in Path(place).glob(f"mur-mcp-*-{pid}-*")]


def scopes_left_by(pid, prefix):
    """Unlike a glob, a walk passes over a cgroup that is removed meanwhile."""
    folders = (name for root in cgroups_left_by(pid) for _, names, _ in os.walk(root) for name in names)
    return [name for name in folders if name.startswith(prefix)]


class Gate:
    """A job waits at it until the test opens it."""

    def __init__(self, folder, name="gate"):
        self.path = folder / name
        os.mkfifo(self.path)
        self.command = f"read < {name}"

    @contextmanager
    def reached(self):
        """Entered once a job is waiting; the job goes on when the block ends."""
        with suppress(BrokenPipeError), self.path.open("w") as file:
            yield
            file.write("\n")

    def open(self):
        with self.reached():
            pass


class Server:
    def __init__(self, portal, client, pid=None, log=None):
        self.portal, self.client, self.pid, self.log = portal, client, pid, log

    def raw(self, tool, arguments, **options):
        return self.portal.call(partial(self.client.call_tool, tool, arguments, **options))

    def call(self, tool, **arguments):
        result = self.raw(tool, arguments)
        self.text = result.content[0].text
        assert not result.is_error, self.text
        assert max(len(self.text.encode()), len(json.dumps(result.structured_content))) <= 8192
        return result.structured_content

    def error(self, tool, **arguments):
        result = self.raw(tool, arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text

    def start(self, *tasks, **options):
        jobs = [task if isinstance(task, dict) else {"description": task} for task in tasks]
        options = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
        self.handle = self.call("parallel_jobs", jobs=jobs, **options)
        return self.handle["run_id"]

    def status(self, run_id, **options):
        return self.call("mur_job_status", run_id=run_id, **options)

    def wait(self, run_id):
        """Until it ends, is blocked or is found dead."""
        while (status := self.status(run_id, wait_seconds=45))["state"] == "running":
            if status["liveness"] == "dead" or "blocked" in status["counts"]:
                break
        return status

    def run(self, *tasks, **options):
        return self.wait(self.start(*tasks, **options))

    def job(self, task, **options):
        status = self.run(task, **options)
        # A search of a short reply for a canary would miss what was cut.
        if "output_omitted_bytes" in status["jobs"][0]:
            status = self.raw(
                "mur_job_status", {"run_id": status["run_id"], "show": "details"}
            ).structured_content
        return status["jobs"][0] | {"run_id": status["run_id"]}

    def all_jobs(self, run_id):
        page = self.status(run_id)
        jobs = page["jobs"]
        while "next_cursor" in page:
            jobs += (page := self.status(run_id, cursor=page["next_cursor"]))["jobs"]
        return sorted(jobs, key=lambda job: job["job"])

    def fleet(self, name, **options):
        options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
        self.handle = self.call("fleet_run", fleet=name, **options)
        return self.wait(self.handle["run_id"])

    def resume(self, run_id, **options):
        self.call("mur_job_resume", run_id=run_id, **options)
        return self.wait(run_id)

    def output(self, run_id, **options):
        return self.call("mur_job_output", run_id=run_id, **options)["text"]

    def kill(self):
        process = psutil.Process(self.pid)
        process.kill()
        until(lambda: not process.is_running())

    def fork_server(self):
        """The newest: a test's process may still have those of earlier servers."""
        children = [p for p in psutil.Process(self.pid).children() if is_fork_server(p)]
        return max(children, key=psutil.Process.create_time)


def trace(job, event_type=None):
    events = map(json.loads, Path(job["folder"], "trace.jsonl").read_text().splitlines())
    return [event for event in events if event_type in (None, event["event_type"])]


def bootstrap_log(job):
    return Path(job["folder"], "logs/bootstrap.log").read_text()


@asynccontextmanager
async def _in_process():
    async with open_supervisor(Home.from_environment(), "mcp") as supervisor:
        yield MurServer(supervisor)


class Preloaded:
    """The tests' end of preloaded.py."""

    SCRIPT = str(Path(__file__).with_name("preloaded.py"))

    def __init__(self, stack):
        self._address = stack.enter_context(tempfile.TemporaryDirectory(prefix="mur-")) + "/socket"
        # Unbuffered output would hide a flush that the program lacks.
        env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        command = [sys.executable, "-P", self.SCRIPT, "listen", self._address]
        listener = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        assert stack.enter_context(listener).stdout.readline()

    def command(self, how):
        return [sys.executable, "-IS", self.SCRIPT, how, self._address]


def files_holding(folder, text):
    """Empty ones are passed over, since the stand-ins for closed paths cannot be read."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    return [path for path in files if text.encode() in path.read_bytes()]


class Mur:
    def __init__(self, folder, preloaded=None):
        self.preloaded = preloaded
        self.folder, self.home, self.project = folder, folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        self.env = {"MUR_HOME": str(self.home), "PATH": os.environ["PATH"], "HOME": str(Path.home())}
        self.env |= {
            name: os.environ[name] for name in ("PYTHONPATH", "PYTHONPYCACHEPREFIX") if name in os.environ
        }
        self.stack = ExitStack()
        self.portal = self.stack.enter_context(start_blocking_portal())
        self._settings = {}
        self._serving = False

    def write(self, name, content):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return path

    def configure(self, **settings):
        self._settings |= settings
        self.write("config.yaml", self._settings)

    def capsule(self, name, **manifest):
        self.write(f"capsules/{name}/murmur.yaml", {"name": name, "version": "1.0.0", **manifest})
        return name

    def shell(self, name="custom", **capabilities):
        return self.capsule(name, capabilities={"shell": {"allow": ["bash"]}, **capabilities})

    def agent(self, name="agent", inference=None, **manifest):
        manifest.setdefault("capabilities", {"shell": {"allow": ["bash"]}})
        return self.capsule(name, inference=inference or {}, **manifest)

    def fleet(self, name="team", **spec):
        self.write(f"fleets/{name}/fleet.yaml", {"name": name, **spec})
        return name

    def connect(self, transport, **options):
        return self.stack.enter_context(self.portal.wrap_async_context_manager(Client(transport, **options)))

    def serve(self, env=None, **options):
        """A server in this process, whose environment the test then shares. A second one gets a process."""
        if self._serving:
            return self.serve_process(env=env, **options)
        self._serving = True
        self.stack.enter_context(mock.patch.dict(os.environ, self.env | (env or {}), clear=True))
        server = self.stack.enter_context(self.portal.wrap_async_context_manager(_in_process()))
        return Server(self.portal, self.connect(server, **options))

    def serve_process(self, *arguments, env=None, program=None, **options):
        """For tests of the process boundary: stdio, signals, crashes, memory."""
        log = self.folder / f"server-{os.urandom(3).hex()}.log"
        if self.preloaded and not program:
            command, *words = self.preloaded.command("tell-pid")
        else:
            command, *words = "/bin/sh", "-c", 'echo $$ >&2; exec "$@"', "sh", *(program or PROGRAM)
        parameters = StdioServerParameters(
            command=command, args=[*words, *arguments], env=self.env | (env or {}), cwd="/"
        )
        client = self.connect(stdio_client(parameters, self.stack.enter_context(log.open("w"))), **options)
        return Server(self.portal, client, int(log.read_text().split()[0]), log)

    def popen(self, *arguments, env=None, program=None, **options):
        program = program or (self.preloaded.command("run") if self.preloaded else PROGRAM)
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | options
        process = subprocess.Popen(
            [*program, *map(str, arguments)], env=self.env | (env or {}), text=True, **options
        )
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        return process

    def cli(self, *arguments, code=0, env=None):
        """In this process; `popen` is for a command's signals, terminal and streams."""
        streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(3)]
        replaced = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
        with (
            mock.patch.dict(os.environ, self.env | (env or {}), clear=not self._serving),
            mock.patch.multiple(sys, argv=["mur-mcp", *map(str, arguments)], **replaced),
            mock.patch("logging.basicConfig"),
            pytest.raises(SystemExit) as ending,
        ):
            command_line.run()
        stdout, stderr = (stream.buffer.getvalue().decode() for stream in streams[1:])
        assert (ending.value.code or 0) == code, stdout + stderr
        return json.loads(stdout) if "--json" in arguments and code != 2 else stdout + stderr

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.project, text=True).strip()

    def repository(self, files):
        for name, text in files.items():
            (self.project / name).write_text(text)
        self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-qm", "Start")
        return self.project
