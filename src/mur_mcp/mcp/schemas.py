"""JSON schemas that every client accepts: no $ref, no anyOf and no null."""

from functools import cache
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import BaseModel

from mur_mcp.runs.replies import types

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


@cache
def of_arguments(model: type[BaseModel]) -> Schema:
    """Without the models' docstrings, since a caller pays for every word."""
    schema = model.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        part.pop("description", None)
    return flattened(schema)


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


def _of_type(kind: Any) -> Schema:
    if is_typeddict(kind):
        fields = {name: _of_type(each) for name, each in get_type_hints(kind).items()}
        return {"type": "object", "properties": fields, "required": sorted(kind.__required_keys__)}
    if get_origin(kind) is list:
        return {"type": "array", "items": _of_type(get_args(kind)[0])}
    if get_origin(kind) is dict:
        return {"type": "object", "additionalProperties": _of_type(get_args(kind)[1])}
    return {"type": {str: "string", int: "integer", float: "number", bool: "boolean"}[kind]}


# Without a run_id the same tool lists runs.
STATUS: Schema = _of_type(types.Status) | {"required": []}
STATUS["properties"]["runs"] = {"type": "array", "items": {"type": "object"}}

# A call that waited, or ran as a task, ends in the status, where `jobs` is a list and not a count.
HANDLE: Schema = _of_type(types.Handle) | {"required": ["run_id"]}
del HANDLE["properties"]["jobs"]

PAGE = _of_type(types.LogPage)
APPLIED = _of_type(types.AppliedChanges)
CATALOG = _of_type(types.CatalogListing)
