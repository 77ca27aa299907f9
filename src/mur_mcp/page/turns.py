"""An agent's turns and tool calls: from its conversation, or else from its trace."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mur_mcp.page.shapes import AgentStep, Count, StepsAnswer, Unchanged, Words
from mur_mcp.records.text import inert, on_screen, one_line
from mur_mcp.runs.logs import Log
from mur_mcp.runs.store.records import job_folder, kept_file
from mur_mcp.runs.supervisor import Supervisor

Json = dict[str, Any]

_STEPS_PER_PAGE = 100
_SHOWN_CHARS = 6000


async def read_steps(
    supervisor: Supervisor, run: str, job: int, attempt: Count, start: Count | None = None, unless: Words = ""
) -> StepsAnswer | Unchanged:
    """Of those up to the end of `attempt`, the steps from `start` on, or the last ones."""
    record = supervisor.store.run(run)
    log, read = Log(supervisor.store, record, job, "trace"), _of_trace
    folder, until = job_folder(record.folder, job), math.inf
    conversation = folder.result.with_name("conversation.jsonl")
    for earlier in supervisor.store.earlier_attempts(record.key, job):
        if earlier.attempt == attempt:
            conversation, until = kept_file(folder, attempt, conversation), (earlier.ended_at or 0) * 1000
    # The conversation holds what `trace.capture` keeps from a model. An agent CLI has none.
    if supervisor.via == "cli" and conversation.exists():
        log.path, read = conversation, _of_conversation
    if (stamp := log.stamp()) == unless:
        return {"unchanged": True}

    def page() -> list[AgentStep]:
        with log.open() as file:
            records = (each for each in _records(file) if each.get("timestamp", 0) <= until)
            steps = islice(
                enumerate(read(records)), start, None if start is None else start + _STEPS_PER_PAGE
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
                yield _ended(call, not message.get("is_error"), message.get("exit_code"), text)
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
                call = _call(event["tool_name"], event.get("input", ""))
                # An agent CLI does not say how its calls ended.
                went_well = {"ok": True, "error": False}.get(event.get("status", ""))
                yield _ended(call, went_well, event.get("exit_code"), _clipped(event.get("output", "")))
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


def _ended(call: AgentStep, went_well: bool | None, exit_code: int | None, text: str) -> AgentStep:
    state = None if went_well is None else "done" if went_well and not exit_code else "failed"
    return call | {"state": state, "exit_code": exit_code, "text": text}


def _clipped(text: str) -> str:
    if (over := len(text) - _SHOWN_CHARS) > 0:
        half = _SHOWN_CHARS // 2
        text = f"{text[:half]}\n[… {over:,} characters left out …]\n{text[-half:]}"
    return on_screen(text)
