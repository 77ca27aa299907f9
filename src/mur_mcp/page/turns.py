"""An agent's turns and tool calls: from its conversation, or else from its trace."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mur_mcp.page.logs import open_log, stamp_of
from mur_mcp.page.requests import Json, ShowTurns
from mur_mcp.records.text import inert, on_screen, one_line
from mur_mcp.runs.store import Store, job_folder

_STEPS_PER_PAGE = 100
_SHOWN_CHARS = 6000
_CONVERSATION = "conversation.jsonl"


def source(store: Store, request: ShowTurns, *, whole: bool) -> Path:
    """An agent CLI keeps its conversation to itself."""
    run = store.run(request.run)
    folder = job_folder(run.folder, store.job(run, request.job).job)
    conversation = folder.result.with_name(_CONVERSATION)
    return conversation if whole and conversation.exists() else folder.trace


def read_steps(path: Path, request: ShowTurns) -> Json:
    if (stamp := stamp_of(path)) == request.unless:
        return {"unchanged": True}
    with open_log(path) as file:
        read = _of_conversation if path.name == _CONVERSATION else _of_trace
        steps = (step | {"index": index} for index, step in enumerate(read(_records(file))))
        if request.start is not None:
            steps = (step for step in islice(steps, request.start, request.start + _STEPS_PER_PAGE))
        return {"steps": list(deque(steps, _STEPS_PER_PAGE)), "size": _STEPS_PER_PAGE, "stamp": stamp}


def _records(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        # The last may be half written.
        with suppress(ValueError):
            yield json.loads(line)


def _of_conversation(messages: Iterable[Json]) -> Iterator[Json]:
    waiting: dict[str, Json] = {}
    turn = 0
    for message in messages:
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


def _of_trace(events: Iterable[Json]) -> Iterator[Json]:
    for event in events:
        match event["event_type"]:
            case "inference":
                tokens = f"{event.get('input_tokens', 0):,} tokens in, {event.get('output_tokens', 0):,} out"
                yield {"kind": "turn", "title": f"Turn {event.get('turn', 0) + 1}", "gist": tokens}
            case "tool_call":
                state = {"ok": "done", "error": "failed"}.get(event.get("status", ""))
                outcome = {"state": state, "text": _clipped(event.get("output", ""))}
                yield _call(event["tool_name"], event.get("input", "")) | outcome
            case "inference_retry":
                yield {"kind": "told", "title": "Retried", "text": _clipped(event.get("reason", ""))}
            case "compaction":
                yield {"kind": "told", "title": "Conversation compacted"}


def _call(tool: str, arguments: object) -> Json:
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
