"""From a file's mapping to a frozen model, with errors and warnings in the contract's words."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from pydantic import ValidationError

from mur_mcp.config import finding, yaml_file
from mur_mcp.config.capabilities import ComponentLimits, Resources
from mur_mcp.config.limits import Limits
from mur_mcp.config.section import Section
from mur_mcp.config.units import problem_text
from mur_mcp.errors import MurError, nearest, quoted, warning

S = TypeVar("S", bound=Section)

_STALE_KEYS = {
    ("hitl", "max_iterations"): "limits.deadline or limits.stuck",
    ("loop", "max_iterations"): "limits.deadline or limits.stuck",
    ("hitl", "max_tokens"): "limits.cost_usd",
}
# Where unknown keys are usual, only one this close to a known key is taken for a slip.
_MISSPELT = 0.88
_OWN_CODES = {"capabilities.network.allow": "E-CAP-001", "capabilities.filesystem.scope": "E-CAP-002"}


@dataclass(frozen=True)
class Checked(Generic[S]):
    """A file's model, with what was unknown or stale in it."""

    value: S
    warnings: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()


def stale_line(key: str, value: object, place: object, instead: str) -> str:
    return f"stale: {key}: {value} in {place} — IGNORED — use {instead}"


def load(model: type[S], path: Path) -> Checked[S]:
    return cast(Checked[S], _load(model, yaml_file.read_bytes(path), path))


def load_optional(model: type[S], path: Path) -> Checked[S]:
    finding.refuse_misnamed(path)
    return load(model, path) if os.path.lexists(path) else cast(Checked[S], _load(model, b"", path))


@lru_cache(maxsize=512)
def _load(model: type[Section], content: bytes, path: Path) -> Checked[Section]:
    return check(model, yaml_file.parse(content, path), path)


def check(model: type[S], data: dict[str, Any], path: Path) -> Checked[S]:
    try:
        value = model.model_validate(data)
    except ValidationError as error:
        raise _explain(error, path) from None
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:  # from a validator of ours
        raise MurError(
            "E-MAN-003", f"a value has the wrong shape: {error}", f"correct {path}", path.name
        ) from None
    stale = tuple(
        stale_line(f"{block}.{key}", data[block][key], path, instead)
        for (block, key), instead in _STALE_KEYS.items()
        if isinstance(data.get(block), dict) and key in data[block]
    )
    return Checked(value, tuple(_unused_keys(value, data, "", path)), stale)


def _explain(error: ValidationError, path: Path) -> MurError:
    first = error.errors()[0]
    parts = [part for part in first["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    if first["type"] == "missing":
        return MurError("E-MAN-001", f"missing required field '{key}'", f"add it to {path}", path.name)
    subject = "capability config" if "capabilities" in parts else "value"
    if first["type"] == "extra_forbidden":
        inner = ComponentLimits if parts[-2:-1] == ["limits"] else Resources
        known = (inner if "capabilities" in parts else Limits).model_fields
        what = f"invalid {subject} for {quoted(key)}: unknown key, and a misspelt bound is no bound"
        return MurError("E-MAN-003", what, f"{nearest(parts[-1], known)} ({path})", path.name)
    problems = {"model_type": "must hold `key: value` lines", "tuple_type": "must be a list"}
    problem = problems.get(first["type"]) or problem_text(error)
    what = f"invalid {subject} for '{key}': {problem}" if key else problem
    return MurError(_OWN_CODES.get(key, "E-MAN-003"), what, f"correct it in {path}", path.name)


def _unused_keys(value: object, data: object, prefix: str, path: Path) -> Iterator[str]:
    if isinstance(value, tuple) and isinstance(data, list):
        for item, raw in zip(value, data, strict=False):
            yield from _unused_keys(item, raw, prefix, path)
    elif isinstance(value, dict) and isinstance(data, dict):
        for key, item in value.items():
            yield from _unused_keys(item, data.get(key), f"{prefix}{key}.", path)
    elif isinstance(value, Section) and isinstance(data, dict):
        fields = type(value).model_fields
        for key, raw in data.items():
            name = quoted(prefix + key)
            if key in value.unimplemented:
                yield warning("W-MAN-001", f"{name} is not implemented", f"remove it from {path}", path.name)
            elif key in fields:
                yield from _unused_keys(getattr(value, key), raw, f"{prefix}{key}.", path)
            elif key not in value.foreign and (
                not value.open_ended or get_close_matches(key, fields, 1, _MISSPELT)
            ):
                yield warning("W-SEC-019", f"unknown key {name}", f"{_meant(key, value)} ({path})", path.name)


def _meant(key: str, section: Section) -> str:
    """A key is misplaced by one indent as often as it is misspelt."""
    fields = type(section).model_fields
    for name in fields:
        if isinstance(inner := getattr(section, name), Section) and key in type(inner).model_fields:
            return f"move it under `{name}`"
    return nearest(key, fields)
