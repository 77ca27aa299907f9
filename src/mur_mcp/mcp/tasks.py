"""The Tasks extension, over the same runs as handles."""

from collections.abc import Sequence
from typing import Any

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.mcpserver import Extension, MethodBinding
from mcp.shared.exceptions import MCPError
from mcp.types import INVALID_PARAMS, CallToolRequestParams, CallToolResult, ElicitResult, RequestParams
from pydantic import Field

from mur_mcp.errors import MurError
from mur_mcp.mcp.call import MODERN, reply
from mur_mcp.mcp.forms import Forms
from mur_mcp.records.text import timestamp
from mur_mcp.runs.replies import wording
from mur_mcp.runs.store import RunRecord
from mur_mcp.runs.supervisor import Supervisor

TASKS = "io.modelcontextprotocol/tasks"
_MISSING_CAPABILITY = -32021
_POLL_MS = 1000

Request = ServerRequestContext[Any, Any]


class TaskParams(RequestParams):
    """Names a task."""

    task_id: str


class UpdateParams(TaskParams):
    """A person's answers to a task's questions."""

    input_responses: dict[str, ElicitResult] = Field(default_factory=dict)


def _declared(request: Request) -> bool:
    # The inspector declares the extension in the older protocol too, where it does not exist.
    capabilities = request.session.client_capabilities
    extensions = (capabilities and capabilities.extensions) or {}
    return request.protocol_version == MODERN and TASKS in extensions


def _task_id(run: RunRecord) -> str:
    """A caller may choose a run's id, but its folder's name cannot be guessed."""
    return f"{run.id}:{run.folder.name}"


class Tasks(Extension):
    """Turns a handle into a task for the clients that declare the extension."""

    identifier = TASKS

    def __init__(self, supervisor: Supervisor, forms: Forms) -> None:
        self._supervisor, self._forms = supervisor, forms

    def methods(self) -> Sequence[MethodBinding]:
        versions = frozenset({MODERN})
        return [
            MethodBinding("tasks/get", TaskParams, self._get, versions),
            MethodBinding("tasks/update", UpdateParams, self._update, versions),
            MethodBinding("tasks/cancel", TaskParams, self._cancel, versions),
        ]

    async def intercept_tool_call(
        self, params: CallToolRequestParams, ctx: Request, call_next: CallNext
    ) -> HandlerResult:
        result = await call_next(ctx)
        handle = result.structured_content if isinstance(result, CallToolResult) else None
        if not (handle and "follow" in handle and _declared(ctx)):
            return result
        run = self._supervisor.store.run(handle["run_id"])
        return {"resultType": "task", **self._task(run, "working", wording.handle_text(handle))}

    def _task(self, run: RunRecord, status: str, message: str) -> dict[str, Any]:
        return {
            "taskId": _task_id(run),
            "status": status,
            "statusMessage": message,
            "createdAt": timestamp(run.started_at),
            "lastUpdatedAt": timestamp(run.ended_at or max(run.started_at, run.owner.beat_wall)),
            "ttlMs": round(self._supervisor.settings_or_defaults().runs.keep * 1000),
            "pollIntervalMs": _POLL_MS,
        }

    def _run(self, request: Request, task_id: str) -> RunRecord:
        if not _declared(request):
            needed: dict[str, Any] = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            raise MCPError(_MISSING_CAPABILITY, f"the client has not declared {TASKS}", needed)
        run = self._supervisor.store.find(task_id.partition(":")[0]) if task_id.isascii() else None
        if not run or _task_id(run) != task_id:
            raise MCPError(INVALID_PARAMS, "unknown task")
        return run

    async def _get(self, request: Request, params: TaskParams) -> dict[str, Any]:
        status = await self._supervisor.status(self._run(request, params.task_id).id)
        run, summary = self._run(request, params.task_id), wording.run_lines(status)
        if forms := self._forms.open(run.id, request.session.client_capabilities, "approval", "input"):
            asked = {key: _wire(form) for key, form in forms.items()}
            return self._task(run, "input_required", summary) | {"inputRequests": asked}
        if status["state"] == "running" and status["liveness"] != "dead" and "ready" not in status:
            return self._task(run, "working", summary)
        if (status["state"], status.get("stop_reason")) == ("stopped", "cancelled"):
            return self._task(run, "cancelled", summary)
        # Also when it is blocked, only serves, or has lost its server: only the result wakes the model.
        return self._task(run, "completed", summary) | {"result": _wire(reply(status, wording.status_text))}

    async def _update(self, request: Request, params: UpdateParams) -> dict[str, Any]:
        await self._forms.deliver(self._run(request, params.task_id).id, params.input_responses)
        return {}

    async def _cancel(self, request: Request, params: TaskParams) -> dict[str, Any]:
        try:
            await self._supervisor.cancel(self._run(request, params.task_id).id)
        except MurError as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None
        return {}


def _wire(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
