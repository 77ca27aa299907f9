"""A scripted model on loopback, which speaks the three wire formats."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import provider_rules

APIS = ("chat", "responses", "messages")
# In a script: say nothing more, and keep the connection open.
SILENCE = object()


def sse(event):
    return b"data: " + json.dumps(event, separators=(",", ":"), ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    tokens: tuple = (100, 10)
    out_of_tokens: bool = False
    # Sent in the form, and with the signature, of the provider that was asked.
    thinking: str = ""

    def thought(self, asked):
        signature = provider_rules.signature(asked.body, len(asked.messages), self.thinking)
        halves = (self.thinking[:2], self.thinking[2:])
        if asked.api == "messages":
            block = {"type": "thinking", "thinking": ""}
            yield {"type": "content_block_start", "index": 99, "content_block": block}
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves]
            for each in (*deltas, {"type": "signature_delta", "signature": signature}):
                yield {"type": "content_block_delta", "index": 99, "delta": each}
        elif asked.provider == "openrouter":
            for piece in (*({"text": half} for half in halves), {"signature": signature}):
                yield delta(reasoning_details=[{"type": "reasoning.text", "index": 0, **piece}])
        else:
            yield from (delta(reasoning_content=half) for half in halves)

    def stream(self, asked):
        first, *rest = self.events(asked.api)
        return [first, *(self.thought(asked) if self.thinking else ()), *rest]

    def events(self, api):
        """The first is a preamble and the second the text; the finish reason is in the last or last
        but one.
        """
        calls = [
            (f"c{n}", name, a if isinstance(a, str) else json.dumps(a))
            for n, (name, a) in enumerate(self.calls)
        ]
        return [
            event if isinstance(event, bytes) else sse(event) for event in getattr(self, f"_{api}")(calls)
        ]

    def _chat(self, calls):
        def delta(**fields):
            return {"choices": [{"delta": fields}]}

        yield from (delta(role="assistant"), delta(content=self.text))
        for index, (call_id, name, arguments) in enumerate(calls):
            yield delta(
                tool_calls=[
                    {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments[:9]}}
                ]
            )
            yield delta(tool_calls=[{"index": index, "function": {"arguments": arguments[9:]}}])
        reason = "length" if self.out_of_tokens else "tool_calls" if calls else "stop"
        yield {"choices": [{"delta": {}, "finish_reason": reason}]}
        usage = {"prompt_tokens": self.tokens[0], "completion_tokens": self.tokens[1]}
        yield sse({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"

    def _responses(self, calls):
        yield from ({"type": "response.created"}, {"type": "response.output_text.delta", "delta": self.text})
        for index, (call_id, name, arguments) in enumerate(calls, 1):
            item = {"type": "function_call", "call_id": call_id, "name": name}
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
            yield {
                "type": "response.function_call_arguments.delta",
                "output_index": index,
                "delta": arguments,
            }
        response = {"usage": {"input_tokens": self.tokens[0], "output_tokens": self.tokens[1]}}
        if self.out_of_tokens:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {
            "type": f"response.{'incomplete' if self.out_of_tokens else 'completed'}",
            "response": response,
        }

    def _messages(self, calls):
        yield {"type": "message_start", "message": {"usage": {"input_tokens": self.tokens[0]}}}
        start = sse(
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        )
        yield start + sse(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": self.text}}
        )
        for index, (call_id, name, arguments) in enumerate(calls, 1):
            yield {
                "type": "content_block_start",
                "index": index,
                "content_block": {"type": "tool_use", "id": call_id, "name": name},
            }
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "input_json_delta", "partial_json": arguments},
            }
        reason = "max_tokens" if self.out_of_tokens else "tool_use" if calls else "end_turn"
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"output_tokens": self.tokens[1]},
        }
        yield {"type": "message_stop"}


def call(tool, **arguments):
    return Say(calls=[(tool, arguments)])


@dataclass
class Http:
    status: int
    body: object = "refused"
    headers: dict = field(default_factory=dict)


@dataclass
class Asked:
    api: str
    body: dict
    headers: object
    provider: str = ""

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def text(self):
        return json.dumps(self.messages, ensure_ascii=False)

    @property
    def task(self):
        content = next(message["content"] for message in self.messages if message.get("role") == "user")
        return content if isinstance(content, str) else content[0]["text"]

    @property
    def last(self):
        """The last message's text, in the chat format."""
        return self.messages[-1]["content"]

    @property
    def answered(self):
        return self.messages[-1].get("role") == "tool"

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", ())]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        page = self.server.model.pages.get(self.path)
        page = page(self.headers) if callable(page) else page
        self.send_response(200 if page else 404)
        self.end_headers()
        self.wfile.write(json.dumps(page).encode())

    def do_POST(self):
        model, api = (
            self.server.model,
            {"completions": "chat"}.get(last := self.path.rpartition("/")[2], last),
        )
        if len(body := self.rfile.read(size := int(self.headers["Content-Length"]))) < size:
            return  # its sender was killed
        body = json.loads(body)
        asked = Asked(api, body, self.headers, model.providers.get(body.get("model"), ""))
        step = model.next_step(asked)
        if step is None:
            return
        plain = isinstance(step, Http)
        with suppress(ConnectionError):
            self.send_response(step.status if plain else 200)
            for name, value in {
                "Content-Type": "application/json" if plain else "text/event-stream",
                **getattr(step, "headers", {}),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            for part in (
                [json.dumps(step.body).encode()]
                if plain
                else step.stream(asked)
                if isinstance(step, Say)
                else step
            ):
                if part is SILENCE:
                    model.silent.set()
                    self.rfile.read(1)
                elif isinstance(part, float):
                    model.closed.wait(part)
                else:
                    self.wfile.write(part if isinstance(part, bytes) else sse(part))


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024


class ScriptedModel:
    """Each step is text, a Say, an Http, None (hang up), a list of raw parts, or a function of the
    request. A request of ours that its provider would reject gets a 400, and fails the test.
    """

    def __init__(self):
        self.providers, self.pages, self.rejected = {}, {}, []
        self.requests, self._steps, self._lock = [], [], threading.Lock()
        self.closed, self.silent = threading.Event(), threading.Event()
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.model = self
        self.url = f"http://127.0.0.1:{self._listener.server_port}/v1"
        threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()

    def script(self, *steps):
        """The last step repeats."""
        self._steps = list(steps)

    def next_step(self, asked):
        with self._lock:
            self.requests.append(asked)
            ours = asked.headers.get("User-Agent", "").startswith("python-httpx")
            if ours and (fault := next(provider_rules.faults(asked), None)):
                self.rejected.append(fault)
                return Http(400, {"error": {"type": "invalid_request_error", "message": fault}})
            step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
        step = step(asked) if callable(step) else step
        return Say(step) if isinstance(step, str) else step

    def entry(self, **fields):
        entry = {"provider": "local", "model": "scripted", "base_url": self.url} | fields
        self.providers[entry["model"]] = entry["provider"]
        return entry

    def install(self, mur, **fields):
        mur.write("models.yaml", {"models": {"main": self.entry(**fields)}})
        mur.configure(default_model="main")

    def close(self):
        self.closed.set()
        self._listener.shutdown()
        self._listener.socket.close()
        assert not self.rejected


# $0.11 for a Say's usual tokens.
BILLED = {"billing": "usage_billed", "cost_per_1k_tokens": 1}
