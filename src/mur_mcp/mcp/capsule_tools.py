"""capsule_NAME: one tool for each capsule that a model may call."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mcp.types import Tool

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.mcp.arguments import CapsuleOptions, CapsuleTask, Schema, flattened, parse, schema_of
from mur_mcp.mcp.call import STARTS_WORK, ClientCall, Result
from mur_mcp.records.text import one_line
from mur_mcp.runs.planning import planner
from mur_mcp.runs.request import JobRequest

_TASKS = {"command": "a command line", "agent": "the prompt", "script": "its input"}


def entries(catalog: Catalog) -> dict[str, Entry]:
    """By tool name. Providers allow 64 characters, and no dot."""
    named: dict[str, Entry] = {}
    for entry in sorted(catalog.capsule_entries().values(), key=lambda entry: "." in entry.name):
        named.setdefault(f"capsule_{entry.name.replace('.', '_')}"[:64], entry)
    return named


def listed(catalog: Catalog) -> Iterator[Tool]:
    for name, entry in entries(catalog).items():
        # mur_catalog says why a broken one is missing.
        with suppress(MurError):
            if planner.may_call(catalog, entry):
                capsule = catalog.declared(entry)
                about = one_line(capsule.manifest.description, 1000)
                about += f" task is {_TASKS[capsule.kind]}." if capsule.kind in _TASKS else ""
                about, schema = about.strip() or f"Runs the capsule {entry.name}.", _input_schema(capsule)
                yield Tool(name=name, description=about, input_schema=schema, annotations=STARTS_WORK)


def _own_schema(capsule: Capsule) -> Schema | None:
    declared = capsule.artifacts[0].manifest.input_schema if capsule.kind == "tool" else None
    return flattened(declared) if declared else None


def _input_schema(capsule: Capsule) -> Schema:
    if own := _own_schema(capsule):
        return own | {"properties": schema_of(CapsuleOptions)["properties"] | own["properties"]}
    return schema_of(CapsuleTask)


def _task(capsule: Capsule, arguments: dict[str, Any]) -> tuple[str, CapsuleOptions]:
    if not (own := _own_schema(capsule)):
        given = parse(CapsuleTask, arguments)
        return given.task, given
    ours = set(CapsuleOptions.model_fields) - set(own["properties"])
    theirs = {name: value for name, value in arguments.items() if name not in ours}
    _check_against(own, theirs, ours)
    options = parse(CapsuleOptions, {name: arguments.get(name) for name in ours})
    return json.dumps(theirs, ensure_ascii=False), options


def _check_against(schema: Schema, arguments: dict[str, Any], ours: set[str]) -> None:
    import jsonschema

    known = schema["properties"]
    if known and not schema.get("additionalProperties") and (unknown := sorted(set(arguments) - set(known))):
        remedy = nearest(unknown[0], [*known, *ours])
        raise MurError("E-ARG-001", f"unknown argument {quoted(unknown[0])}", remedy)
    try:
        jsonschema.validate(arguments, schema)
    except jsonschema.ValidationError as error:
        what = f"bad argument at {error.json_path[:80]}: {error.message[-200:]}"
        raise MurError("E-ARG-001", what) from None
    except jsonschema.SchemaError as error:
        raise MurError("E-ART-001", f"the tool's input_schema is not valid: {error.message[:200]}") from None


async def run(call: ClientCall, catalog: Catalog, entry: Entry, arguments: dict[str, Any]) -> Result:
    planner.require_target(catalog, entry)
    task, options = _task(catalog.declared(entry), arguments)
    jobs = [JobRequest(entry.name, task, options.cwd)]
    return await call.dispatch_and_wait({}, jobs, None, options.wait_seconds)
