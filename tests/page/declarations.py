"""Prints TypeScript declarations of the page's requests and answers, from the server's own types."""

import inspect
import json
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from mur_mcp.page.api import OPERATIONS
from mur_mcp.page.shapes import ActionResult, Circumstances

PLAIN = {str: "string", int: "number", float: "number", bool: "boolean", NoneType: "null"}
interfaces = {}


def members(hints, required):
    fields = (f"{name}{'?' * (name not in required)}: {written(hint)}" for name, hint in hints.items())
    return f"{{ {'; '.join(fields)} }}"


def written(hint):
    origin, arguments = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        interfaces[hint.__name__] = members(get_type_hints(hint), hint.__required_keys__)
        return hint.__name__
    if origin is Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin in (Union, UnionType):
        return " | ".join(map(written, arguments))
    if origin is list:
        return f"({written(arguments[0])})[]"
    return f"Record<string, {written(arguments[1])}>" if origin is dict else PLAIN[hint]


def main():
    requests, answers, actions = [], [], []
    written(Circumstances)
    for op, function in OPERATIONS.items():
        hints = get_type_hints(function)
        del hints["supervisor"]
        answers.append(f"{op}: {written(answer := hints.pop('return'))}")
        parameters = inspect.signature(function).parameters.values()
        fields = members(hints, {each.name for each in parameters if each.default is each.empty})
        requests.append(f"{op}: {fields}")
        actions += [f'({{ op: "{op}" }} & {fields})'] * (answer is ActionResult)
    print(f"interface Requests {{ {'; '.join(requests)} }}")
    print(f"interface Answers {{ {'; '.join(answers)} }}")
    print(f"type ActionRequest = {' | '.join(actions)};")
    for name, fields in interfaces.items():
        print(f"interface {name} {fields}")


if __name__ == "__main__":
    main()
