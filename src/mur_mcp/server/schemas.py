"""JSON schemas that every client accepts: no $ref, no anyOf and no null."""

from typing import Any

Schema = dict[str, Any]

_DEEPEST = 8
_SCHEMA_MAPS, _SCHEMA_VALUES = ("properties", "patternProperties"), ("items", "additionalProperties")
_KEPT = (
    "type description default enum const required format pattern "
    "minimum maximum exclusiveMinimum exclusiveMaximum "
    "minLength maxLength minItems maxItems uniqueItems"
)


def flattened(schema: Schema) -> Schema:
    return {"properties": {}} | _flatten(schema, schema, _DEEPEST) | {"type": "object"}


def _flatten(part: Any, root: Schema, depth: int) -> Schema:
    """What cannot be said plainly is left out, which only makes the schema accept more."""
    if not isinstance(part, dict) or not depth:
        return {}
    target: Any = root if str(part.get("$ref")).startswith("#/") else None
    for name in str(part.get("$ref")).split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    listed = part.get("anyOf") or part.get("oneOf")
    choices = [each for each in listed if each != {"type": "null"}] if isinstance(listed, list) else []
    flat = _flatten(choices[0] if len(choices) == 1 else target, root, depth - 1)
    flat |= {key: part[key] for key in _KEPT.split() if part.get(key) is not None}
    if isinstance(flat.get("type"), list):
        types = [name for name in flat.pop("type") if name != "null"]
        flat |= {"type": types[0]} if len(types) == 1 else {}
    for key in (key for key in _SCHEMA_MAPS if isinstance(part.get(key), dict)):
        flat[key] = {name: _flatten(inner, root, depth - 1) for name, inner in part[key].items()}
    for key in (key for key in _SCHEMA_VALUES if key in part):
        flat[key] = part[key] if isinstance(part[key], bool) else _flatten(part[key], root, depth - 1)
    return flat


def _object(
    required: str, *, string: str = "", integer: str = "", number: str = "", **others: Schema
) -> Schema:
    kinds = {"string": string, "integer": integer, "number": number}
    leaves = {name: {"type": kind} for kind, names in kinds.items() for name in names.split()}
    return {"type": "object", "properties": leaves | others, "required": required.split()}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


_STRINGS = _array({"type": "string"})
_JOB = _object(
    "job agent state output output_bytes",
    string="agent state description output stop_reason settlement resource_limit advice error question "
    "answer_with folder branch diffstat",
    integer="job output_bytes output_omitted_bytes exit_code",
    number="cost_usd",
)
STATUS = _object(
    "",
    string=(
        "run_id state liveness started stop_reason settlement "
        "next_cursor fleet activity result branch diffstat"
    ),
    integer="round jobs_left",
    number="cost_usd",
    counts={"type": "object", "additionalProperties": {"type": "integer"}},
    warnings=_STRINGS,
    jobs=_array(_JOB),
    runs=_array({"type": "object"}),
)
HANDLE = _object("run_id", string="run_id status follow fleet note state", warnings=_STRINGS) | {
    "description": (
        "A handle, whose `jobs` is a count. A call that waited, or ran as a task, ends in the status instead."
    )
}
PAGE = _object(
    "text total_bytes",
    string="run_id text state stop_reason settlement note",
    integer="job total_bytes next_offset dropped_bytes omitted_bytes",
)
_ENTRY = _object(
    "name kind", string="name kind description cannot_start", tools=_STRINGS, limits={"type": "object"}
)
CATALOG = _object(
    "capsules fleets", string="next_cursor", capsules=_array(_ENTRY), fleets=_array(_ENTRY), warnings=_STRINGS
)
