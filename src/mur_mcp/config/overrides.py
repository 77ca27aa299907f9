"""config.yaml's `capsules` and `fleets`: the operator's settings, merged over the file of that name."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mur_mcp.config import checking, yaml_file
from mur_mcp.config.checking import Checked, S
from mur_mcp.errors import MurError, nearest, quoted, warning

Overrides = Mapping[str, dict[str, Any] | None]
_MISSPELT = 0.75


def applied(own: Checked[S], data: dict[str, Any], override: dict[str, Any], config: Path) -> Checked[S]:
    """`own` was checked from `data`, so whatever is wrong now is config.yaml's."""
    override = yaml_file.nested(override)
    both = checking.check(type(own.value), yaml_file.merged(data, override), config)
    without = checking.check(type(own.value), data, config)
    added = tuple(line for line in both.warnings if line not in without.warnings)
    stale = tuple(line for line in both.stale if line not in without.stale)
    emptied = tuple(
        warning("W-MAN-002", f"{quoted(key)} is empty, which discards the file's own", None, config.name)
        for key in _emptied_keys(data, override)
    )
    return Checked(both.value, own.warnings + added + emptied, own.stale + stale)


def _emptied_keys(data: dict[str, Any], override: dict[str, Any]) -> Iterator[str]:
    """A block whose last line is commented out reads as null, and so replaces the whole block."""
    for key, value in override.items():
        if value is None and data.get(key):
            yield key
        elif isinstance(value, dict) and isinstance(data.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _emptied_keys(data[key], value))


def _unmatched(overrides: Overrides, names: Collection[str]) -> Iterator[str]:
    return (name for name, override in overrides.items() if override and name not in names)


def unmatched_warnings(key: str, overrides: Overrides, names: Collection[str], config: Path) -> list[str]:
    return [
        warning(
            "W-SEC-019",
            f"{quoted(f'{key}.{name}')} applies to nothing, since there is none of that name",
            f"{nearest(name, names)} ({config})",
            config.name,
        )
        for name in _unmatched(overrides, names)
    ]


def refuse_if_misspelt(
    key: str, overrides: Overrides, names: Collection[str], name: str, config: Path
) -> None:
    """Settings that were meant for `name` may restrict it, so it does not run without them."""
    folded = {each.lower(): each for each in names}
    for written in _unmatched(overrides, names):
        close = get_close_matches(written.lower().partition(".")[0], folded, 1, _MISSPELT)
        if close and folded[close[0]] == name:
            what = f"{quoted(f'{key}.{written}')} applies to nothing, and seems meant for '{name}'"
            raise MurError(
                "E-MAN-003", what, f"write it as `{name}:` under `{key}:` in {config}", config.name
            )
