"""An agent's turns and tool calls: from its conversation, or else from its trace."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mur_mcp.page.shapes import AgentStep, Count, StepsAnswer, Unchanged, Words
from mur_mcp.records.text import inert, on_screen, one_line
from mur_mcp.runs.logs import Log
from mur_mcp.runs.store import job_folder
from mur_mcp.runs.supervisor import Supervisor

Json = dict[str, Any]

_STEPS_PER_PAGE = 100
_SHOWN_CHARS = 6000


async def read_steps(
    supervisor: Supervisor, run: str, job: int, start: Count | None = None, unless: Words = ""
) -> StepsAnswer | Unchanged:
    """The steps from `start` on, or the last ones."""
    record = supervisor.store.run(run)
    log, read = Log(supervisor.store, record, job, "trace"), _of_trace
    conversation = job_folder(record.folder, job).result.with_name("conversation.jsonl")
    # The conversation holds what `trace.capture` keeps from a model. An agent CLI has none.
    if supervisor.via == "cli" and conversation.exists():
        log.path, read = conversation, _of_conversation
    if (stamp := log.stamp()) == unless:
        return {"unchanged": True}

    def page() -> list[AgentStep]:
        with log.open() as file:
            steps = islice(
                enumerate(read(_records(file))), start, None if start is None else start + _STEPS_PER_PAGE
            )
            return [{**step, "index": index} for index, step in deque(steps, _STEPS_PER_PAGE)]

    return {"steps": await supervisor.machine.in_thread(page), "size": _STEPS_PER_PAGE, "stamp": stamp}


def _records(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        # The last may be half written.
        with suppress(ValueError):
            yield json.loads(line)


def _of_conversation(records: Iterable[Json]) -> Iterator[AgentStep]:
    waiting: dict[str, AgentStep] = {}
    turn = 0
    for message in records:
        text = _clipped(message.get("text", ""))
        if message["role"] == "tool":
            if call := waiting.pop(message.get("tool_call_id", ""), None):
                yield call | {"state": "failed" if message.get("is_error") else "done", "text": text}
        elif message["role"] == "user":
            yield {"kind": "told", "title": "Message" if turn else "Task", "text": text}
        else:
            yield {"kind": "turn", "title": f"Turn {(turn := turn + 1)}", "text": text}
            waiting = {c["id"]: _call(c["name"], c["arguments"]) for c in message.get("tool_calls", ())}
    yield from waiting.values()


def _of_trace(records: Iterable[Json]) -> Iterator[AgentStep]:
    for event in records:
        match event["event_type"]:
            case "inference":
                tokens = f"{event.get('input_tokens', 0):,} tokens in, {event.get('output_tokens', 0):,} out"
                yield {"kind": "turn", "title": f"Turn {event.get('turn', 0) + 1}", "gist": tokens}
            case "tool_call":
                state = {"ok": "done", "error": "failed"}.get(event.get("status", ""))
                call = _call(event["tool_name"], event.get("input", ""))
                yield call | {"state": state, "text": _clipped(event.get("output", ""))}
            case "inference_retry":
                yield {"kind": "told", "title": "Retried", "text": _clipped(event.get("reason", ""))}
            case "compaction":
                yield {"kind": "told", "title": "Conversation compacted"}


def _call(tool: str, arguments: object) -> AgentStep:
    named = arguments if isinstance(arguments, dict) else {"input": arguments} if arguments else {}
    shown = {
        inert(name): _clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in islice(named.items(), 20)
    }
    gist = one_line(next(iter(shown.values()), ""), 200)
    return {"kind": "call", "title": one_line(tool, 100), "gist": gist, "arguments": shown, "state": "queued"}


def _clipped(text: str) -> str:
    if (over := len(text) - _SHOWN_CHARS) > 0:
        half = _SHOWN_CHARS // 2
        text = f"{text[:half]}\n[… {over:,} characters left out …]\n{text[-half:]}"
    return on_screen(text)
