"""config.yaml's `capsules` and `fleets`: the operator's settings, merged over the file of that name.

No restriction is lost by accident. Lifting one takes a value that says so: `false`, a rule for the same tool,
or `{replace: VALUE}`, which discards the file's own value.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from mur_mcp.config.capsule import policy_in
from mur_mcp.config.manifest import Policy, ToolRule, ToolRules
from mur_mcp.config.yaml_file import Checked, S, check, merged, nested
from mur_mcp.errors import MurError, nearest, quoted, warning

Overrides = Mapping[str, dict[str, Any] | None]
_MISSPELT = 0.75


def applied(own: Checked[S], override: dict[str, Any], config: Path) -> Checked[S]:
    """`own` has been checked already, so whatever is wrong now is config.yaml's."""
    model, data = type(own.value), own.value.model_dump(exclude_unset=True)
    before, override = check(model, data, config), _with_replacements(data, nested(override))
    if "tools" in data.get("entitlements", ()) and "entitlements" in override:
        rules = check(ToolRules, override["entitlements"], config).value.tools
        data["entitlements"]["tools"] = [
            rule for rule in data["entitlements"]["tools"] if not _is_overruled(ToolRule(**rule), rules)
        ]
    both = check(model, merged(data, override), config)
    added = tuple(line for line in both.warnings if line not in before.warnings)
    stale = tuple(line for line in both.stale if line not in before.stale)
    return Checked(both.value, own.warnings + added, own.stale + stale)


def _with_replacements(own: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Removes from `own` what the override replaces. Returns its plain values, without empty ones."""
    plain = {}
    for key, value in override.items():
        if isinstance(value, dict) and list(value) == ["replace"]:
            own.pop(key, None)
            value = value["replace"]
        if isinstance(value, dict):
            plain[key] = _with_replacements(own[key] if isinstance(own.get(key), dict) else {}, value)
        elif value is not None:
            plain[key] = value
    return plain


def _is_overruled(own: ToolRule, rules: tuple[ToolRule, ...]) -> bool:
    """By a rule for the same pattern, or by a wider one that is stricter."""
    strictness = get_args(Policy).index
    stricter = strictness(policy_in(rules, own.pattern) or "allow") > strictness(own.policy)
    return stricter or any(rule.pattern == own.pattern for rule in rules)


def unmatched(key: str, overrides: Overrides, names: Collection[str], config: Path) -> list[str]:
    """A warning for each override that names nothing."""
    lines = []
    for name in filter(overrides.get, overrides.keys() - names):
        what = f"{quoted(f'{key}.{name}')} applies to nothing, since there is none of that name"
        lines.append(warning("W-SEC-019", what, f"{nearest(name, names)} ({config})", config.name))
    return sorted(lines)


def refuse_if_misspelt(key: str, overrides: Overrides, names: Collection[str], name: str, file: Path) -> None:
    """Settings that were meant for `name` may restrict it, so it does not run without them."""
    folded = {each.lower(): each for each in names}
    for written in filter(overrides.get, overrides.keys() - names):
        close = get_close_matches(written.lower().partition(".")[0], folded, 1, _MISSPELT)
        if close and folded[close[0]] == name:
            what = f"{quoted(f'{key}.{written}')} applies to nothing, and seems meant for '{name}'"
            raise MurError("E-MAN-003", what, f"write it as `{name}:` under `{key}:` in {file}", file.name)
