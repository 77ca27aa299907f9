"""Both protocol eras, schemas, resources, elicitation and Tasks."""

import json
import re
import subprocess

import pytest
from mcp.shared.exceptions import MCPError
from mcp.types import ElicitResult

from tests.support.model import call
from tests.support.mur import PROGRAM, Gate, until
from tests.support.wire import Wire

ERAS = pytest.mark.parametrize("mode", ["legacy", "auto"])
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


@ERAS
def test_tools_are_small_plain_and_annotated(mur, mode):
    server = mur.serve(mode=mode)
    assert (server.client.protocol_version == "2026-07-28") == (mode == "auto")
    assert "Do not poll" in server.client.instructions
    tools = server.portal.call(server.client.list_tools).tools
    core = [
        [tool.name, tool.description, tool.input_schema]
        for tool in tools
        if not tool.name.startswith("capsule_")
    ]
    assert len(core) == 9
    assert len(json.dumps(core)) <= 7500
    listed = [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in tools]
    assert len(json.dumps(listed)) < 14_000
    for tool in tools:
        assert not re.search(r'\$ref|anyOf|"null"', json.dumps(tool.input_schema))
    assert {tool.name for tool in tools if tool.annotations.read_only_hint} == {
        "mur_job_status",
        "mur_job_output",
        "mur_catalog",
    }


@ERAS
def test_runs_logs_and_traces_are_resources(mur, mode):
    server = mur.serve(mode=mode)
    uri = f"mur://runs/{server.job('echo hi')['run_id']}"

    def read(address):
        return server.portal.call(server.client.read_resource, address).contents[0].text

    assert uri in [resource.uri for resource in server.portal.call(server.client.list_resources).resources]
    assert json.loads(read(uri))["state"] == "done"
    assert read(f"{uri}/jobs/0/output") == "hi\n"
    assert "session_end" in read(f"{uri}/jobs/0/trace")
    for bad in ("mur://runs/none", f"{uri}/jobs/../../x", "file:///etc/passwd"):
        with pytest.raises(MCPError):
            read(bad)


def asking_agent(mur, model):
    model.script(call("write_file", path="f", content="x"), "done")
    return mur.agent(entitlements={"tools": [{"pattern": "write_file", "policy": "ask"}]})


@ERAS
@pytest.mark.parametrize(
    ("action", "state"), [("accept", "done"), ("decline", "done"), ("cancel", "blocked")]
)
def test_an_approval_reaches_the_person_by_elicitation(mur, model, mode, action, state):
    shown = []

    async def person(_, form):
        shown.append(form.message)
        return ElicitResult(action=action, content={"approve": True} if action == "accept" else None)

    asking_agent(mur, model)
    server = mur.serve(mode=mode, elicitation_callback=person)
    status = server.call("capsule_agent", task="go", cwd=str(mur.project), wait_seconds=30)
    assert server.status(status["run_id"])["state"] == status["state"] == state
    assert len(shown) == 1
    assert "write_file" in shown[0]
    assert (mur.project / "f").exists() == (action == "accept")
    assert len(server.call("mur_job_status")["runs"]) == 1


class Modern(Wire):
    def __init__(self, env, capabilities, program=PROGRAM):
        self.capabilities = capabilities
        super().__init__(env, program)

    def greet(self):
        pass

    def post(self, method, **params):
        facts = {"protocolVersion": "2026-07-28", "clientCapabilities": self.capabilities}
        return super().post(
            method, _meta={f"io.modelcontextprotocol/{key}": value for key, value in facts.items()}, **params
        )

    def task(self, task, **options):
        return self.request(
            "tools/call", name="parallel_jobs", arguments={"jobs": [{"description": task}], **options}
        )

    def settled(self, task):
        return until(
            lambda: (
                (found := self.request("tasks/get", taskId=task["taskId"]))["status"] != "working" and found
            )
        )


def test_a_task_follows_a_run_to_its_result_from_any_server(mur):
    gate = Gate(mur.project)
    with Modern(mur.env, TASKS) as wire, Modern(mur.env, TASKS) as other:
        task = wire.task(f"{gate.command}; exit 3", cwd=str(mur.project), run_id="mine")
        assert (task["resultType"], other.request("tasks/get", taskId=task["taskId"])["status"]) == (
            "task",
            "working",
        )
        gate.open()
        assert other.settled(task)["result"]["structuredContent"]["jobs"][0]["exit_code"] == 3
        assert wire.request("tasks/get", taskId="mine")["error"]["code"] == -32602
        other.request("tasks/cancel", taskId=(long := wire.task("sleep 600"))["taskId"])
        assert wire.settled(long)["status"] == "cancelled"
        assert wire.task("true", agent="nobody")["isError"]
        wire.capabilities = {}
        assert wire.task("true")["structuredContent"]["status"] == "dispatched"
        assert wire.request("tasks/get", taskId=task["taskId"])["error"]["code"] == -32021


def test_a_task_carries_an_approval(mur, model):
    with Modern(mur.env, TASKS | {"elicitation": {}}) as wire:
        task = wire.task("go", agent=asking_agent(mur, model), cwd=str(mur.project))
        ((key, form),) = wire.settled(task)["inputRequests"].items()
        assert form["method"] == "elicitation/create"
        wire.request("tasks/update", taskId=task["taskId"], inputResponses={"stale": {"action": "accept"}})
        assert wire.settled(task)["status"] == "input_required"
        wire.request(
            "tasks/update",
            taskId=task["taskId"],
            inputResponses={key: {"action": "accept", "content": {"approve": True}}},
        )
        assert wire.settled(task)["status"] == "completed"
        assert (mur.project / "f").exists()


def test_junk_on_the_stream_does_not_end_the_server(mur):
    with Wire(mur.env, stderr=subprocess.DEVNULL) as wire:
        wire.process.stdin.write(b'\xff{"half\n[]\n')
        assert wire.wait(wire.start(["true"]))["state"] == "done"
