"""What a calling model may start."""

from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.fleet import Fleet
from mur_mcp.errors import Refusal


def may_call(catalog: Catalog, entry: Entry) -> bool:
    targets = catalog.settings.parallel_jobs.targets
    return entry.origin != "profile" if targets is None else entry.name in targets


def require_target(catalog: Catalog, entry: Entry) -> None:
    if not may_call(catalog, entry):
        remedy = f"the operator can add it to parallel_jobs.targets in {catalog.home.config}"
        raise Refusal(f"'{entry.name}' is not in parallel_jobs.targets", remedy)


def require_fleet(catalog: Catalog, fleet: Fleet) -> None:
    listed = catalog.settings.fleet_run.fleets
    names = filter(None, (*fleet.spec.members, fleet.spec.router))
    if listed is None:
        allowed = all(catalog.entry(name).origin != "profile" for name in names)
    else:
        allowed = fleet.name in listed
    if not allowed:
        remedy = f"the operator can add it to fleet_run.fleets in {catalog.home.config}"
        raise Refusal(f"fleet '{fleet.name}' is not in fleet_run.fleets", remedy)


def require_yes(catalog: Catalog) -> None:
    if not catalog.settings.parallel_jobs.allow_yes:
        remedy = (
            "a person approves with `mur-mcp approve RUN`, "
            f"or the operator sets parallel_jobs.allow_yes in {catalog.home.config}"
        )
        raise Refusal("a calling model may not approve tool calls", remedy)
