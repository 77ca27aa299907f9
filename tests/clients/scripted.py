"""A model on loopback that speaks each agent CLI's API, and answers as a test's script says."""

import json
import os
import threading
from base64 import urlsafe_b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

TOKENS_IN, TOKENS_OUT = 900, 100


@dataclass
class Reply:
    text: str = ""
    # The end of an offered tool's name, and its arguments.
    call: tuple[str, dict] | None = None
    # "whole", "max_tokens", or "cut": the connection closes in the middle of the text.
    ending: str = "whole"
    status: int = 200
    id: str = field(default_factory=lambda: os.urandom(8).hex())


@dataclass
class Request:
    body: dict
    headers: dict
    tools: list[str]
    # What the tools have answered so far, each as text.
    results: list[str]

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    def offered(self, name):
        return min((tool for tool in self.tools if tool.endswith(name)), key=len, default=None)


def _parts(messages, key):
    return [part for message in messages if isinstance(message.get(key), list) for part in message[key]]


class Messages:
    def read(self, body):
        results = [part["content"] for part in _parts(body["messages"], "content") if "tool_use_id" in part]
        return [tool["name"] for tool in body.get("tools", ())], results

    def whole(self, request, reply):
        blocks = [{"type": "text", "text": reply.text}] if reply.text else []
        if reply.call:
            name, arguments = reply.call
            blocks.append({"type": "tool_use", "id": f"toolu_{reply.id}", "name": name, "input": arguments})
        usual = "tool_use" if reply.call else "end_turn"
        return {
            "type": "message",
            "id": f"msg_{reply.id}",
            "role": "assistant",
            "model": request.body["model"],
            "content": blocks,
            "stop_reason": "max_tokens" if reply.ending == "max_tokens" else usual,
            "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
        }

    def events(self, request, reply):
        message = self.whole(request, reply)
        so_far = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": message | so_far}
        for index, block in enumerate(message["content"]):
            if block["type"] == "text":
                empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                empty = {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            if reply.ending == "cut":
                return
            yield {"type": "content_block_stop", "index": index}
        reason = {"stop_reason": message["stop_reason"]}
        yield {"type": "message_delta", "delta": reason, "usage": {"output_tokens": TOKENS_OUT}}
        yield {"type": "message_stop"}


class Responses:
    def read(self, body):
        names = []
        for tool in [*body.get("tools", ()), *_parts(body["input"], "tools")]:
            name = tool.get("name", tool["type"])
            names += [f"{name}.{inner['name']}" for inner in tool["tools"]] if "tools" in tool else [name]
        return names, [item["output"] for item in body["input"] if "output" in item]

    def events(self, request, reply):
        response = {"id": f"resp_{reply.id}", "model": request.body["model"], "created_at": 1}
        yield {"type": "response.created", "response": response}
        if reply.text:
            item = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant"}
            yield {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}}
            yield {"type": "response.output_text.delta", "item_id": item["id"], "delta": reply.text}
            if reply.ending == "cut":
                return
            content = [{"type": "output_text", "text": reply.text}]
            yield {
                "type": "response.output_item.done",
                "output_index": 0,
                "item": item | {"content": content},
            }
        if reply.call:
            item = self._call(reply) | {"status": "completed"}
            yield {"type": "response.output_item.added", "output_index": 1, "item": item}
            yield {"type": "response.output_item.done", "output_index": 1, "item": item}
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
        response |= {"usage": usage | {"total_tokens": TOKENS_IN + TOKENS_OUT}}
        if reply.ending == "max_tokens":
            why = {"incomplete_details": {"reason": "max_output_tokens"}}
            yield {"type": "response.incomplete", "response": response | why}
        else:
            yield {"type": "response.completed", "response": response}

    def _call(self, reply):
        (namespace, _, name), arguments = reply.call[0].rpartition("."), reply.call[1]
        item = {"id": f"fc_{reply.id}", "call_id": f"call_{reply.id}"}
        if name == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        item |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if isinstance(arguments, str):
            return item | {"type": "custom_tool_call", "input": arguments}
        return item | {"type": "function_call", "arguments": json.dumps(arguments)}


class Chat:
    def read(self, body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        return [tool["function"]["name"] for tool in body.get("tools", ())], results

    def events(self, request, reply):
        def chunk(delta, reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            return {"id": reply.id, "model": request.body["model"], "choices": [choice]}

        yield chunk({"role": "assistant", "content": reply.text})
        if reply.ending == "cut":
            return
        if reply.call:
            function = {"name": reply.call[0], "arguments": json.dumps(reply.call[1])}
            yield chunk({"tool_calls": [{"index": 0, "id": f"call_{reply.id}", "function": function}]})
        reason = "length" if reply.ending == "max_tokens" else "tool_calls" if reply.call else "stop"
        yield chunk({}, reason) | {"usage": {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}}


class Gemini:
    def read(self, body):
        names = [each["name"] for each in _parts(body.get("tools") or (), "functionDeclarations")]
        answers = [part.get("functionResponse") for part in _parts(body["contents"], "parts")]
        return names, [next(iter(answer["response"].values())) for answer in answers if answer]

    def whole(self, request, reply):
        parts = [{"text": reply.text}] if reply.text else []
        parts += [{"functionCall": {"name": reply.call[0], "args": reply.call[1]}}] if reply.call else []
        candidate = {"content": {"role": "model", "parts": parts}}
        if reply.ending == "cut":
            return {"candidates": [candidate]}
        return {
            "candidates": [candidate | {"finishReason": "STOP" if reply.ending == "whole" else "MAX_TOKENS"}],
            "usageMetadata": {"promptTokenCount": TOKENS_IN, "candidatesTokenCount": TOKENS_OUT},
        }

    def events(self, request, reply):
        yield self.whole(request, reply)


class CodeAssist(Gemini):
    def whole(self, request, reply):
        return {"response": super().whole(request, reply)}


_APIS = {"/messages": Messages(), "/responses": Responses(), "/completions": Chat(), "Content": Gemini()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        """It plays the user's proxy too, and then answers for whichever host was asked for."""
        self.send_response(200)
        self.end_headers()
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as secured:
            _Handler(secured, self.client_address, self.server)

    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path, str(self.headers)))
        if self.path == "/api.json":
            return self._json(self.server.catalog)
        if self.path.endswith("/accounts/check"):
            routing = {
                "workspace_backend_origin": "NO_CONSTRAINT",
                "account_routing_override": "NO_CONSTRAINT",
            }
            return self._json({"accounts": [{"id": "a", **routing}]})
        return self.send_error(426 if self.headers["upgrade"] else 404)

    def do_POST(self):
        path, data = self.path.partition("?")[0], self._body()
        self.server.seen.append((self.headers["host"], self.path, str(self.headers)))
        if path.endswith("/token"):
            return self._renew(json.loads(data) if data.startswith(b"{") else dict(parse_qsl(data.decode())))
        if path.endswith((":loadCodeAssist", "/tokeninfo")):
            return self._json(
                {
                    "currentTier": {"id": "standard-tier"},
                    "cloudaicompanionProject": "p",
                    "scope": "",
                    "expires_in": 3600,
                }
            )
        api = next((api for end, api in _APIS.items() if path.endswith(end)), None)
        if not api:
            return self.send_error(404)
        body = json.loads(data)
        if path.startswith("/v1internal"):
            api, body = CodeAssist(), body["request"]
        tools, results = api.read(body)
        results = [each if isinstance(each, str) else json.dumps(each) for each in results]
        request = Request(body, {name.lower(): value for name, value in self.headers.items()}, tools, results)
        reply = self.server.answer(request)
        with suppress(OSError):
            self._send(api, request, reply, streamed=body.get("stream") or "stream" in path)
        return None

    def _body(self):
        if self.headers["content-length"]:
            return self.rfile.read(int(self.headers["content-length"]))
        body = b""
        while self.headers["transfer-encoding"] and (size := int(self.rfile.readline() or b"0", 16)):
            body += self.rfile.read(size + 2)[:-2]
        return body

    def _renew(self, asked):
        self.server.refresh_tokens.append(asked["refresh_token"])
        self._json(tokens("renewed", 2**32) | {"expires_in": 3600, "scope": "user:inference user:profile"})

    def _json(self, value):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(data := json.dumps(value).encode()))
        self.end_headers()
        self.wfile.write(data)

    def _send(self, api, request, reply, streamed):
        if reply.status != 200:
            error = {"code": reply.status, "type": "scripted", "message": f"scripted {reply.status}"}
            kind, text = "application/json", json.dumps({"type": "error", "error": error})
        elif streamed:
            kind, text = "text/event-stream", "".join(map(_event, api.events(request, reply)))
        elif reply.ending == "cut":
            return
        else:
            kind, text = "application/json", json.dumps(api.whole(request, reply))
        self.send_response(reply.status)
        self.send_header("content-type", kind)
        self.send_header("retry-after", "1")
        self.end_headers()
        self.wfile.write(text.encode())


def tokens(name, expiry, issuer=""):
    """A made-up login."""
    about = {"sub": name, "exp": expiry, "iss": issuer, "client_id": "c"}
    claims = urlsafe_b64encode(json.dumps(about).encode()).decode().rstrip("=")
    return {
        "id_token": f"e30.{claims}.{name}-id",
        "access_token": f"e30.{claims}.sig",
        "refresh_token": f"{name}-refresh",
    }


def _event(data):
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"


class Model(ThreadingHTTPServer):
    """`script` takes a Request and returns a Reply."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.refresh_tokens = None, [], []
        # Each request's host, path and headers; what it shows as a proxy; opencode's list of models.
        self.seen, self.tls, self.catalog = [], None, {}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def answer(self, request):
        if not request.tools:  # the CLIs also ask for titles and summaries
            return Reply("ok")
        self.requests.append(request)
        reply = self.script(request)
        if reply.call:
            reply.call = (request.offered(reply.call[0]) or reply.call[0], reply.call[1])
        return reply

    def replies(self, *replies):
        """Gives these in turn, and the last from then on."""
        left = [reply if isinstance(reply, Reply) else Reply(reply) for reply in replies]

        def script(_):
            reply = left.pop(0) if len(left) > 1 else left[0]
            return Reply(reply.text, reply.call, reply.ending, reply.status)

        self.script = script

    def close(self):
        self.shutdown()
        self.server_close()
