"""Commands that show and change run limits and tool policy."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import typer

from mur_mcp.cli.common import Capsules, Cost, Deadline, Json, Stuck, attended, show
from mur_mcp.config import editing
from mur_mcp.config.capsule import AGENT_TOOLS
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.editing import Place
from mur_mcp.config.home import Home
from mur_mcp.config.limits import KEYS, Key
from mur_mcp.config.manifest import Policy
from mur_mcp.config.units import format_duration
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.runs.planning import planner
from mur_mcp.runs.request import checked_limits

Kind = Literal["fleets", "capsules"]
Unset = Annotated[list[str] | None, typer.Option(metavar="KEY", help="Remove deadline, stuck or cost_usd.")]
Changes = dict[Key, str | float | None]


def _changes(
    deadline: str | None, stuck: str | None, cost: float | None, unset: Sequence[str] | None
) -> Changes:
    checked_limits(deadline, stuck, cost)
    given: Changes = {"deadline": deadline, "stuck": stuck, "cost_usd": cost}
    changes: Changes = {key: value for key, value in given.items() if value is not None}
    for name in unset or ():
        key = next((key for key in KEYS if key == name.replace("-", "_")), None)
        if key is None:
            raise MurError("E-ARG-001", f"there is no limit named {quoted(name)}", nearest(name, KEYS))
        changes[key] = None
    return changes


def _find(catalog: Catalog, name: str, kinds: Sequence[Kind]) -> tuple[Kind, Entry]:
    entries = {"fleets": catalog.fleet_entries(), "capsules": catalog.capsule_entries()}
    for kind in kinds:
        if name in entries[kind]:
            return kind, entries[kind][name]
    what = " or ".join(kind.removesuffix("s") for kind in kinds)
    known = [other for kind in kinds for other in entries[kind]]
    raise MurError("E-ARG-002", f"no {what} named {quoted(name)}", nearest(name, known))


def _report(catalog: Catalog, found: tuple[Kind, Entry] | None) -> dict[str, Any]:
    bounds, names, stale = planner.global_limits(catalog), [], []
    if found and found[0] == "capsules":
        bounds, names = planner.limits_of_capsule(catalog, catalog.declared(found[1]), None), [found[1].name]
    elif found:
        fleet = catalog.fleet(found[1].name)
        bounds, stale = planner.limits_of_fleet(catalog, fleet, None), [*fleet.stale]
        names = [*fleet.spec.members, *filter(None, [fleet.spec.router])]
    for name in names:
        with suppress(MurError):
            stale += catalog.declared(catalog.entry(name)).stale
    billable = True  # an agent that has no model yet may get a billed one
    with suppress(MurError):
        billable = not found or any(catalog.capsule(name).billable for name in names)
    report = {key: planner.describe_bound(getattr(bounds, key), billable=billable) for key in KEYS}
    return report | {"stale": list(dict.fromkeys([*stale, *catalog.config.stale]))}


def _limits_text(report: dict[str, Any]) -> str:
    lines = []
    for key in KEYS:
        value, absent = report[key]["value"], "off" if key == "stuck" else "none"
        shown = absent if value is None else f"${value:g}" if key == "cost_usd" else format_duration(value)
        note = f" — {report[key]['note']}: nothing here is billed" if "note" in report[key] else ""
        lines.append(f"{key:<9} {shown:<8} {report[key]['source']}{note}")
    if attended() and report["deadline"]["source"] == "default":
        lines.append(
            "A run started at a terminal has no default deadline, and the default for stuck only warns."
        )
    return "\n".join([*lines, *report["stale"]])


def limits_of(*kinds: Kind) -> Any:
    def limits(
        name: Annotated[str | None, typer.Argument(help="Whose limits.")] = None,
        everywhere: Annotated[bool, typer.Option("--global", help="The limits in config.yaml.")] = False,
        deadline: Deadline = None,
        stuck: Stuck = None,
        cost_usd: Cost = None,
        unset: Unset = None,
        capsules: Capsules = None,
        as_json: Json = False,
    ) -> None:
        """Show the limits in force and where each is set, or change them."""
        changes = _changes(deadline, stuck, cost_usd, unset)
        if (name and everywhere) or (changes and not name and not everywhere):
            raise MurError("E-ARG-001", "say whose limits", "pass NAME or --global")
        home = Home.from_environment()
        found = _find(Catalog(home, capsules or ()), name, kinds) if name else None
        if changes:
            editing.set_limits(Place.of(found[1], found[0], home) if found else Place(home.config), changes)
        show(_report(Catalog(home, capsules or ()), found), as_json, _limits_text)

    return limits


def policy_setter(policy: Policy) -> Any:
    def command(name: str, tool: str, capsules: Capsules = None, as_json: Json = False) -> None:
        catalog = Catalog(Home.from_environment(), capsules or ())
        entry = catalog.entry(name)
        capsule, place = catalog.declared(entry), Place.of(entry, "capsules", catalog.home)
        if policy != "deny" and not capsule.grants_tool(tool) and not tool.endswith("*"):
            _grant(catalog, entry, place, tool)
        editing.set_policy(place, tool, policy)
        done = {"name": name, "tool": tool, "policy": policy, "file": str(place.file)}
        show(done, as_json, "{name}: {tool} is now {policy} ({file})".format_map)

    command.__doc__ = f"Set the policy for a tool, or for a `prefix*`, to {policy}."
    return command


def _grant(catalog: Catalog, entry: Entry, place: Place, tool: str) -> None:
    """A policy means nothing for a tool that the capsule lacks, so the tool is given to it."""
    capsule = catalog.declared(entry)
    declared = [item.name.rpartition("/")[2] for item in capsule.manifest.artifacts]
    programs = [*capsule.manifest.capabilities.shell.allow, tool]
    if tool in ("write_file", "edit_file"):
        editing.set_value(place, ("capabilities", "filesystem", "read_only"), False)
    elif tool == "fleet_run":
        agents = dict.fromkeys((*catalog.settings.fleet_run.agents, entry.name))
        editing.set_value(Place(catalog.home.config), ("fleet_run", "agents"), list(agents))
    elif tool in AGENT_TOOLS or tool in declared:
        return
    elif "/" in tool or tool.split() != [tool]:
        what = f"{quoted(tool)} is not a tool or a bare program name"
        raise MurError("E-ARG-001", what, nearest(tool, AGENT_TOOLS))
    elif entry.origin == "profile":
        spawn = {"mode": "allowlist", "allowed": programs}
        editing.set_value(place, ("entitlements", "processes", "spawn"), spawn)
    else:
        editing.set_value(place, ("capabilities", "shell", "allow"), programs)
