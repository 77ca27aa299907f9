"""The catalog as a caller sees it: what each entry is, its limits, and why it cannot start."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, cast

from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.limits import KEYS, InForce
from mur_mcp.errors import MurError, nearest, quoted
from mur_mcp.records.text import REPLY_BYTES, fitting_warnings, head_within, inert, json_size, one_line
from mur_mcp.runs.planning import planner
from mur_mcp.runs.replies.status import bad_cursor
from mur_mcp.runs.replies.types import CatalogEntry, CatalogListing
from mur_mcp.runs.supervisor import Supervisor

Group = Literal["capsules", "fleets"]


async def list_catalog(
    supervisor: Supervisor, name: str | None, cursor: str | None, *, paged: bool
) -> CatalogListing:
    catalog = supervisor.catalog()
    capsules, fleets = catalog.capsule_entries(), catalog.fleet_entries()
    groups: dict[Group, dict[str, Entry]] = {"capsules": capsules, "fleets": fleets}
    entries = [(group, entry) for group, named in groups.items() for entry in named.values()]
    if name is not None and not (entries := [pair for pair in entries if pair[1].name == name]):
        remedy = nearest(name, [*capsules, *fleets])
        raise MurError("E-ARG-002", f"no capsule or fleet named {quoted(name)}", remedy)
    if cursor and not (cursor.isdecimal() and len(cursor) < 9):
        raise bad_cursor(cursor)
    listing: CatalogListing = {"capsules": [], "fleets": []}
    if warnings := [*catalog.config.warnings, *catalog.config.stale]:
        listing["warnings"] = fitting_warnings(warnings, 800)
    start = int(cursor or 0)
    for index, (group, entry) in enumerate(entries[start:], start):
        described = await _describe(supervisor, catalog, group, entry, detailed=name is not None)
        if paged and index > start and json_size(listing) + json_size(described) > REPLY_BYTES - 400:
            return {**listing, "left_out": len(entries) - index, "next_cursor": str(index)}
        listing[group].append(described)
    return listing


async def _describe(
    supervisor: Supervisor, catalog: Catalog, group: Group, entry: Entry, *, detailed: bool
) -> CatalogEntry:
    fields: CatalogEntry = {"name": entry.name, "kind": "fleet" if group == "fleets" else "capsule"}
    if detailed:
        fields["file"] = str(entry.file)
    describe = _fleet if group == "fleets" else _capsule
    try:
        warnings = await describe(supervisor, catalog, entry, fields, detailed)
    except MurError as error:
        return {**fields, "cannot_start": head_within(inert(str(error)), 900)}
    if warnings:
        fields["warnings"] = fitting_warnings(warnings, 1500 if detailed else 500)
    return fields


async def _capsule(
    supervisor: Supervisor, catalog: Catalog, entry: Entry, fields: CatalogEntry, detailed: bool
) -> Sequence[str]:
    capsule = catalog.declared(entry)
    grants = capsule.manifest.capabilities
    fields["kind"], fields["tools"] = capsule.kind, capsule.tools[:40]
    fields["description"] = _brief(capsule.manifest.description)
    bounds = planner.limits_of_capsule(catalog, capsule, None)
    fields["limits"] = _limits(bounds, billable=capsule.kind == "agent")
    if detailed:
        fields["resources"] = grants.resources.model_dump(exclude_none=True)
        allowed = _brief(", ".join(grants.network.allow))
        fields["network"] = "open" if grants.network.open else allowed or "closed"
    if supervisor.via == "mcp":
        planner.require_target(catalog, entry)
    capsule = catalog.resolved(entry)
    fields["tools"] = capsule.tools[:40]
    fields["limits"] = _limits(bounds, billable=capsule.billable)
    if capsule.models:
        fields["model"] = _brief(capsule.models[0].model or capsule.models[0].provider)
    return [*await supervisor.engine.executor(catalog).admit(capsule), *capsule.warnings, *capsule.stale]


async def _fleet(
    supervisor: Supervisor, catalog: Catalog, entry: Entry, fields: CatalogEntry, detailed: bool
) -> Sequence[str]:
    fleet = catalog.fleet(entry.name)
    spec, bounds = fleet.spec, planner.limits_of_fleet(catalog, fleet, None)
    fields["description"] = _brief(spec.description or spec.display_name)
    fields["members"] = list(spec.members[:24])
    texts = {"router": spec.router, "goal": spec.goal, "done_when": spec.loop.done_when}
    fields |= cast(CatalogEntry, {name: _brief(text) for name, text in texts.items() if text})
    fields["limits"] = _limits(bounds, billable=True)
    request = supervisor.request(fleet=entry.name, goal="any")
    plan = await supervisor.engine.plan("RUN", request, (), nested=True)
    fields["limits"] = _limits(bounds, billable=plan.billable)
    return [*fleet.warnings, *fleet.stale]


def _brief(text: str) -> str:
    return head_within(one_line(text, 200), 400)


def _limits(bounds: InForce, *, billable: bool) -> dict[str, str]:
    shown = {str(key): f"{getattr(bounds, key).show()} ({getattr(bounds, key).source})" for key in KEYS}
    return shown if billable else shown | {"cost_usd": "does not apply"}


def stale_keys(catalog: Catalog) -> list[str]:
    """Every setting in the catalog that loads but is ignored."""
    lines: list[str] = []
    with suppress(MurError):
        lines += catalog.config.stale
    for entry in catalog.capsule_entries().values():
        with suppress(MurError):
            lines += () if entry.origin == "bundled" else catalog.declared(entry).stale
    for entry in catalog.fleet_entries().values():
        with suppress(MurError):
            lines += () if entry.origin == "bundled" else catalog.fleet(entry.name).stale
    return lines
