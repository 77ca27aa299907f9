"""The limits in force for a capsule or a fleet, and the command that changes each."""

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.fleet import Fleet
from mur_mcp.config.limits import FLEET_DEADLINE, JOB_DEADLINE, Bound, InForce, Limits, Scope, resolve
from mur_mcp.runs.request import Via

_SET = "{flag} <{value}>"


def resume_call(via: Via, run_id: str, job: int | None = None) -> str:
    """How this caller resumes a run."""
    call, flag = (
        (f"mur-mcp resume {run_id}", "--job ")
        if via == "cli"
        else (f"mur_job_resume run_id={run_id}", "job=")
    )
    return call if job is None else f"{call} {flag}{job}"


def call_scope(via: Via, run_id: str, limits: Limits) -> Scope:
    argument = _SET if via == "cli" else "{key}=<{value}>"
    return Scope("call", limits, f"{resume_call(via, run_id)} {argument}")


def global_scope(catalog: Catalog) -> Scope:
    return Scope("global", catalog.settings.limits, f"mur-mcp limits --global {_SET}")


def for_capsule(catalog: Catalog, capsule: Capsule, call: Scope | None, *, attended: bool = False) -> InForce:
    entry = catalog.find_capsule(capsule.name)
    if entry is None or entry.file != capsule.file:
        change = (
            f"set limits.{{key}}: <{{value}}> in {str(capsule.file).replace('{', '{{').replace('}', '}}')}"
        )
    else:
        # Alone, a name means the fleet when there is one.
        change = f"mur-mcp {'agent ' * bool(catalog.find_fleet(capsule.name))}limits {capsule.name} {_SET}"
    scopes = [*filter(None, [call]), Scope("agent", capsule.manifest.limits, change), global_scope(catalog)]
    return resolve(scopes, default_deadline=JOB_DEADLINE, attended=attended)


def for_fleet(catalog: Catalog, fleet: Fleet, call: Scope | None, *, attended: bool = False) -> InForce:
    own = Scope("fleet", fleet.spec.own_limits, f"mur-mcp limits {fleet.name} {_SET}")
    scopes = [*filter(None, [call]), own, global_scope(catalog)]
    return resolve(scopes, default_deadline=FLEET_DEADLINE, attended=attended)


def globally(catalog: Catalog, call: Scope | None = None) -> InForce:
    return resolve(
        [*filter(None, [call]), global_scope(catalog)], default_deadline=JOB_DEADLINE, attended=False
    )


def describe(bound: Bound, *, billable: bool) -> dict[str, object]:
    described: dict[str, object] = {"value": bound.value, "source": bound.source}
    if bound.key == "cost_usd" and not billable:
        described["note"] = "does not apply"
    return described
