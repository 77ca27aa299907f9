"""Everything that can be known about a call before a job starts. Whatever is wrong fails here."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mur_mcp.config import checking
from mur_mcp.config.capsule import AGENT_TOOLS, Capsule
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.cwd import checked_cwd
from mur_mcp.config.fleet import Fleet
from mur_mcp.config.limits import Bound, InForce
from mur_mcp.config.models import Model, ModelsFile
from mur_mcp.config.units import format_size
from mur_mcp.errors import CannotStart, MurError, Refusal, warning
from mur_mcp.job.commands import shell_of, task_argv
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import Secrets
from mur_mcp.job.session import allow_command
from mur_mcp.runs.executor import Executor
from mur_mcp.runs.planning import access, scopes
from mur_mcp.runs.planning.plan import CHECK_CAPSULE, Plan
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.sandbox import git_folders
from mur_mcp.workspace import require_isolable


class _Resolved(NamedTuple):
    capsules: dict[str, Capsule]
    bounds: dict[str, InForce]
    job_costs: dict[str, Bound]
    run_cost: Bound
    fleet: Fleet | None = None


class Planner:
    """Checks one call."""

    def __init__(self, run_id: str, request: RunRequest, catalog: Catalog, machine: Machine) -> None:
        self._run_id, self._request, self._catalog, self._machine = run_id, request, catalog, machine
        self._call = scopes.call_scope(request.via, run_id, request.limits)
        self._warnings: list[str] = []

    async def plan(self, executor: Executor, jobs: Sequence[JobRequest], *, nested: bool = False) -> Plan:
        """`nested` is a fleet that an agent starts, in the agent's own folder and on its budget."""
        request, catalog = self._request, self._catalog
        catalog.home.require_room()
        if request.yes and request.via == "mcp":
            access.require_yes(catalog)
        found = self._batch(jobs) if request.fleet is None else self._fleet(request.fleet)
        capsules = found.capsules
        if request.memory:
            capsules = {name: self._with_memory(each, request.memory) for name, each in capsules.items()}
        self._warnings += await executor.admit_call(request, jobs, capsules.values())
        folders = {request.cwd} if request.fleet else {job.cwd for job in jobs}
        cwds = {} if nested else await self._checked_folders(folders)
        for name, capsule in capsules.items():
            self._warnings += [*await executor.admit(capsule), *capsule.warnings, *capsule.stale]
            if capsule.billable and not nested:
                self._warnings += await self._billable_notice(capsule, found.bounds[name])
        return Plan(
            self._run_id,
            request,
            catalog,
            executor,
            capsules,
            found.bounds,
            found.job_costs,
            found.run_cost,
            found.fleet,
            cwds,
            {path: git_folders(path, catalog.home, catalog.settings.roots) for path in cwds.values()},
            _secrets(catalog, capsules.values()),
            list(dict.fromkeys([*self._warnings, *catalog.config.warnings, *catalog.config.stale])),
        )

    def _batch(self, jobs: Sequence[JobRequest]) -> _Resolved:
        catalog, request = self._catalog, self._request
        capsules, bounds, job_costs = {}, {}, {}
        for name in dict.fromkeys(job.agent for job in jobs):
            entry = (
                Entry(name, "capsule", Path(request.manifest)) if request.manifest else catalog.entry(name)
            )
            if request.via == "mcp":
                access.require_target(catalog, entry)
            capsules[name] = capsule = catalog.resolved(entry)
            bounds[name] = scopes.for_capsule(catalog, capsule, self._call, attended=request.attended)
            # An agent's own cap bounds each of its jobs. Only a person's call replaces it.
            if capsule.manifest.limits.cost_usd and not (request.via == "cli" and request.limits.cost_usd):
                job_costs[name] = scopes.for_capsule(catalog, capsule, None).cost_usd
        _check_commands(jobs, capsules)
        run_cost = scopes.globally(catalog, self._call).cost_usd
        self._require_within(run_cost, scopes.globally(catalog).cost_usd)
        return _Resolved(capsules, bounds, job_costs, run_cost)

    def _fleet(self, name: str) -> _Resolved:
        catalog, request = self._catalog, self._request
        fleet = catalog.fleet(name)
        spec = fleet.spec
        if request.via == "mcp":
            access.require_fleet(catalog, fleet)
        if not (request.goal or spec.goal):
            raise MurError("E-ARG-001", f"fleet '{name}' has no goal of its own", "pass a goal")
        for member in spec.members:
            _require_needs(catalog.declared(catalog.entry(member)), spec.needs, catalog)
        checker = CHECK_CAPSULE if spec.loop.done_when.startswith("command:") else None
        capsules = {each: catalog.capsule(each) for each in (*spec.members, spec.router, checker) if each}
        bounds = scopes.for_fleet(catalog, fleet, self._call, attended=request.attended)
        self._require_within(bounds.cost_usd, scopes.for_fleet(catalog, fleet, None).cost_usd)
        self._warnings += [*fleet.warnings, *fleet.stale]
        return _Resolved(capsules, dict.fromkeys(capsules, bounds), {}, bounds.cost_usd, fleet)

    def _require_within(self, asked: Bound, configured: Bound) -> None:
        if self._request.via == "mcp" and configured.value and (asked.value or 0) > configured.value:
            what = f"cost_usd {asked.show()} is above the configured cap of {configured.show()}"
            raise Refusal(
                what, f"a call may only lower it; the operator can run: {configured.command(asked.show())}"
            )

    def _with_memory(self, capsule: Capsule, size: int) -> Capsule:
        """A model may raise the default, but not a bound that the operator declared."""
        grants = capsule.manifest.capabilities
        resources, changes = grants.resources, {"cgroup_memory_bytes": size}
        for key in ("cgroup_memory_bytes", "memory_bytes"):
            declared = getattr(resources, key) if key in resources.model_fields_set else None
            if declared and size > declared:
                if self._request.via == "mcp":
                    what = f"memory {format_size(size)} is above {capsule.name}'s {format_size(declared)}"
                    remedy = f"a call may only lower it; the operator can raise capabilities.resources.{key}"
                    raise Refusal(what, remedy)
                changes[key] = size
        grants = grants.model_copy(update={"resources": resources.model_copy(update=changes)})
        return replace(capsule, manifest=capsule.manifest.model_copy(update={"capabilities": grants}))

    async def _checked_folders(self, cwds: set[str | None]) -> dict[str, Path]:
        catalog, isolation = self._catalog, self._request.isolation
        if None in cwds and isolation != "none":
            remedy = "pass the project's absolute path as cwd"
            raise MurError("E-GIT-001", f"isolation '{isolation}' needs a cwd", remedy)
        checked = {
            cwd: checked_cwd(cwd, catalog.home, catalog.settings.roots) for cwd in cwds if cwd is not None
        }
        for path in checked.values():
            if isolation != "none":
                await require_isolable(self._machine, path, isolation == "worktree")
            elif catalog.home.root.is_relative_to(path):
                what = f"cwd {path} holds $MUR_HOME, so processes cannot list it or add files directly in it"
                self._warnings.append(warning("W-RUN-002", what))
        return checked

    async def _billable_notice(self, capsule: Capsule, bounds: InForce) -> list[str]:
        from mur_mcp.models import describe_rate

        if bounds.cost_usd.value is not None:
            return []
        model = next(model for model in _models([capsule]) if model.billed_as == "usage_billed")
        payer = f"{model.provider} on an API key"
        if model.model:
            payer = f"{model.model} at {await self._machine.in_thread(describe_rate, model)}"
        return [
            f"⚠ billable, no cost cap — deadline {bounds.deadline.show()}, {payer} · "
            f"set one: pass cost_usd, or {bounds.cost_usd.command('5')}"
        ]


def _check_commands(jobs: Sequence[JobRequest], capsules: Mapping[str, Capsule]) -> None:
    # A shell takes any line, so one of its jobs stands for all.
    taking_any: set[str] = set()
    for job in jobs:
        if job.agent in taking_any:
            continue
        if (capsule := capsules[job.agent]).kind == "command":
            task_argv(capsule, job.task)
            taking_any |= {job.agent} if shell_of(capsule) else set()
        elif job.ready or job.terminal:
            what = f"{'ready' if job.ready else 'terminal'} is for commands, and {capsule.name} runs none"
            raise MurError("E-ARG-001", what, "leave it out, or use a command capsule such as shell")


def _require_needs(member: Capsule, needs: Sequence[str], catalog: Catalog) -> None:
    runs_fleets = member.name in catalog.settings.fleet_run.agents
    for need in needs:
        granted = member.grants_tool(need) or (need == "fleet_run" and runs_fleets)
        allowed = granted and member.policy(need) != "deny"
        # A command or a script works on files directly, without an agent's tools.
        if not allowed and (member.kind == "agent" or need not in AGENT_TOOLS):
            raise CannotStart(f"{member.name} has no {need}", allow_command(member.name, need))


def _models(capsules: Iterable[Capsule]) -> list[Model]:
    return [model for capsule in capsules for model in (*capsule.models, *_models(capsule.children))]


def _secrets(catalog: Catalog, capsules: Collection[Capsule]) -> Secrets:
    models = _models(capsules)
    # A broken models.yaml disables agents, not commands.
    with suppress(MurError):
        models += checking.load_optional(ModelsFile, catalog.home.models).value.models.values()
    variables = frozenset(name for capsule in capsules for name in capsule.secret_variables)
    files = {file for capsule in capsules for file in capsule.secret_files}
    if not models:
        return Secrets(variables, tuple(sorted(files)))
    from mur_mcp.models import key_files, key_variables

    files |= {str(file) for model in models for file in key_files(model)}
    files |= {str(capsule.file) for capsule in capsules if capsule.holds_key}
    return Secrets(variables.union(*map(key_variables, models)), tuple(sorted(files)))
