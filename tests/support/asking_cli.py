"""An ACP agent that asks permission for each tool call in its prompt (a JSON list), and says the verdicts."""

import json

from acp_agent import answer, receive, say, send, update

OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]


def ask(calls):
    verdicts = []
    for number, call in enumerate(calls):
        about = {"toolCallId": f"c{number}", "title": "a call", **call}
        update("tool_call", **about, status="pending")
        asked = {"sessionId": "s1", "toolCall": about, "options": OPTIONS}
        send(id=number, method="session/request_permission", params=asked)
        verdicts.append(receive()["result"]["outcome"]["optionId"])
        update("tool_call_update", **about, status="completed" if verdicts[-1] == "allow_once" else "failed")
    say(" ".join(verdicts))
    return {"result": {"stopReason": "end_turn"}}


while request := receive():
    if request.get("method") == "session/prompt":
        send(id=request["id"], **ask(json.loads(request["params"]["prompt"][0]["text"].split("\n\n")[-1])))
    elif "id" in request:
        send(id=request["id"], **answer(request["method"], request["params"]))
