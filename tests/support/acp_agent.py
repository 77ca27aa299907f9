"""An ACP agent that does what its prompt says: a JSON list of steps. It records what it is sent."""

import json
import sys
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **fields):
    send(method="session/update", params={"sessionId": "s1", "update": {"sessionUpdate": kind, **fields}})


def say(text, **fields):
    update("agent_message_chunk", content={"type": "text", "text": text}, **fields)


def receive():
    line = sys.stdin.readline() or sys.exit()
    with Path("received").open("a") as file:
        file.write(line)
    return json.loads(line)


def call(number, kind, asks):
    about = {"toolCallId": f"c{number}", "kind": kind, "title": f"a {kind} call"}
    update("tool_call", **about, status="pending")
    chosen = "allow_once"
    if asks:
        kinds = ("allow_always", "allow_once", "reject_once")
        options = [{"optionId": each, "name": each, "kind": each} for each in kinds]
        request = {"sessionId": "s1", "toolCall": {"toolCallId": f"c{number}"}, "options": options}
        send(id=number, method="session/request_permission", params=request)
        chosen = receive()["result"]["outcome"]["optionId"]
    update("tool_call_update", **about, status="completed" if chosen == "allow_once" else "failed")
    say(chosen)


def prompt(steps):
    for number, (step, value) in enumerate(steps):
        if step in ("result", "error"):
            return {step: value}
        if step == "say":
            say(value, messageId=f"m{number}")
        elif step in ("ask", "unasked"):
            call(number, value, step == "ask")
        elif step == "cost":
            update("usage_update", used=1, size=2, cost={"amount": value, "currency": "USD"})
        elif step == "wait":
            receive()
            return {"result": {"stopReason": "cancelled"}}
        elif step == "exit":
            sys.exit(value)
    return {"result": {"stopReason": "end_turn"}}


def answer(method, params):
    if method == "session/prompt":
        return prompt(json.loads(params["prompt"][0]["text"].split("\n\n")[-1]))
    if method == "session/load":
        if "--forgetful" in sys.argv:
            return {"error": {"code": -32601, "message": "Method not found"}}
        say("replayed")
    return {"result": {"protocolVersion": 1, "sessionId": "s1"}}


if __name__ == "__main__":
    print("a banner that is not JSON", flush=True)
    while request := receive():
        if "id" in request:
            send(id=request["id"], **answer(request["method"], request["params"]))
