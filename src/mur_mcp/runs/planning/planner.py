"""Checks a call against its caller's authority, and works out its limits, before any job starts.

Whatever can be known to be wrong fails here. The result is a Plan, under which every attempt runs.
"""

import json
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mur_mcp.config import yaml_file
from mur_mcp.config.capsule import AGENT_TOOLS, Capsule
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.cwd import checked_cwd, git_folders
from mur_mcp.config.fleet import Fleet
from mur_mcp.config.limits import FLEET_DEADLINE, JOB_DEADLINE, Bound, InForce, Limits, Scope, resolve
from mur_mcp.config.models import Model, ModelsFile
from mur_mcp.config.units import format_size
from mur_mcp.errors import CannotStart, MurError, Refusal, warning
from mur_mcp.job.admission import admit, effective_capabilities
from mur_mcp.job.commands import task_argv
from mur_mcp.job.job import run_job
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobHost, JobSpec, Secrets
from mur_mcp.job.session import allow_command
from mur_mcp.runs.request import JobRequest, RunRequest, Via, resume_call
from mur_mcp.sandbox.environment import withholds
from mur_mcp.workspace.workspace import require_isolable

if TYPE_CHECKING:
    from mur_mcp.runs.grants import CallGrants


class Executor(Protocol):
    """A place to run jobs."""

    async def admit(self, capsule: Capsule) -> list[str]:
        """Raises if the capsule cannot start; else returns the warnings for its handle."""

    async def admit_call(
        self, request: RunRequest, jobs: Sequence[JobRequest], capsules: Iterable[Capsule]
    ) -> list[str]:
        """The same for what a call asks beyond its capsules."""

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        """Emits the job's events to `host`, a Settlement last, and leaves its records in `spec.folder`."""


class InProcess:
    """Runs jobs on this machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def admit(self, capsule: Capsule) -> list[str]:
        return await admit(self._machine, capsule)

    async def admit_call(
        self, request: RunRequest, jobs: Sequence[JobRequest], capsules: Iterable[Capsule]
    ) -> list[str]:
        warnings = []
        if request.memory and (ceiling := await self._machine.host.memory_ceiling()):
            require_under_ceiling(request.memory, ceiling)
        elif request.memory:
            warnings.append(
                warning("W-SEC-010", "`memory` is not enforced, since no cgroup bounds this host's jobs")
            )
        for capsule in capsules if request.ports == "private" else ():
            warnings += await admit_private_ports(self._machine, capsule)
        return warnings

    async def run(self, spec: JobSpec, host: JobHost) -> None:
        await run_job(spec, host, self._machine)


def require_under_ceiling(size: int, ceiling: int) -> None:
    if size > ceiling:
        what = f"memory {format_size(size)} is above the ceiling of {format_size(ceiling)} for all jobs"
        raise Refusal(what, "ask for less; the operator can raise host.memory_ceiling_bytes")


async def admit_private_ports(machine: Machine, capsule: Capsule) -> list[str]:
    return await machine.host.admit(
        effective_capabilities(capsule), starts_processes=capsule.starts_processes, private_loopback=True
    )


CHECK_CAPSULE = "shell"


@dataclass(frozen=True)
class Plan:
    """One caller's call, checked against that caller's authority. Every attempt runs under one."""

    run_id: str
    request: RunRequest
    catalog: Catalog
    executor: Executor
    capsules: Mapping[str, Capsule]
    # For a batch, each capsule's own; a fleet's members all have the fleet's.
    bounds: Mapping[str, InForce]
    run_cost: Bound
    # For the capsules that bound what each of their jobs may spend.
    job_costs: Mapping[str, Bound]
    fleet: Fleet | None = None
    cwds: Mapping[str, Path] = field(default_factory=dict)
    # For each of them, the parts of its git repository that lie outside it.
    git_folders: Mapping[Path, tuple[Path, ...]] = field(default_factory=dict)
    secrets: Secrets = field(default_factory=Secrets)
    grants: "CallGrants | None" = None
    warnings: Sequence[str] = ()
    # Stands for this server's environment.
    environ: Mapping[str, str] | None = None
    called_ns: int = field(default_factory=time.time_ns)

    @property
    def billable(self) -> bool:
        return any(capsule.billable or capsule.may_run_fleets for capsule in self.capsules.values())

    def denied(self, *agents: str) -> tuple[str, ...]:
        """What is closed to any of them, and so stays out of a record."""
        lists = (self.capsules[name].manifest.capabilities.filesystem.deny for name in agents)
        return tuple(dict.fromkeys(path for each in (*lists, self.secrets.files) for path in each))

    def covers(self, job: JobRequest) -> bool:
        return job.agent in self.capsules and (job.cwd is None or job.cwd in self.cwds)


class Planner:
    """Checks one call, and gathers what its Plan holds."""

    def __init__(self, run_id: str, request: RunRequest, catalog: Catalog, machine: Machine) -> None:
        self._run_id, self._request, self._catalog, self._machine = run_id, request, catalog, machine
        self._call = call_scope(request.via, run_id, request.limits)
        self._warnings: list[str] = []

    async def plan(self, executor: Executor, jobs: Sequence[JobRequest], *, nested: bool = False) -> Plan:
        """`nested` is a fleet that an agent starts, in the agent's own folder and on its budget."""
        request, catalog = self._request, self._catalog
        catalog.home.require_room()
        if request.yes and request.via == "mcp":
            require_yes(catalog)
        plan = self._batch(executor, jobs) if request.fleet is None else self._fleet(executor, request.fleet)
        capsules = plan.capsules
        if request.memory:
            capsules = {name: self._with_memory(each, request.memory) for name, each in capsules.items()}
        self._warnings += await executor.admit_call(request, jobs, capsules.values())
        folders = {request.cwd} if request.fleet else {job.cwd for job in jobs}
        cwds = {} if nested else await self._checked_folders(folders)
        for name, capsule in capsules.items():
            self._warnings += await executor.admit(capsule)
            if capsule.billable and not nested:
                self._warnings += await self._billable_notice(capsule, plan.bounds[name])
        # Remarks on the files come last, since a reply may have room for only the first warnings.
        for file in filter(None, (plan.fleet, *capsules.values())):
            self._warnings += [*file.warnings, *file.stale]
        secrets, grants = _secrets(catalog, capsules.values()), None
        if request.grants:
            from mur_mcp.runs.grants import CallGrants

            grants = CallGrants(request, catalog, inherited=nested)
            grants.refuse_if_denied(capsules.values(), cwds.values(), secrets)
        return replace(
            plan,
            capsules=capsules,
            grants=grants,
            cwds=cwds,
            git_folders={
                path: git_folders(path, catalog.home, catalog.settings.roots) for path in cwds.values()
            },
            secrets=secrets,
            warnings=list(dict.fromkeys([*self._warnings, *catalog.config.warnings, *catalog.config.stale])),
        )

    def _batch(self, executor: Executor, jobs: Sequence[JobRequest]) -> Plan:
        catalog, request = self._catalog, self._request
        capsules, bounds, job_costs = {}, {}, {}
        for name in dict.fromkeys(job.agent for job in jobs):
            entry = (
                Entry(name, "capsule", Path(request.manifest)) if request.manifest else catalog.entry(name)
            )
            if request.via == "mcp":
                require_target(catalog, entry)
            capsules[name] = capsule = catalog.resolved(entry)
            bounds[name] = limits_of_capsule(catalog, capsule, self._call, attended=request.attended)
            # An agent's own cap bounds each of its jobs. Only a person's call replaces it.
            if capsule.manifest.limits.cost_usd and not (request.via == "cli" and request.limits.cost_usd):
                job_costs[name] = limits_of_capsule(catalog, capsule, None).cost_usd
        _check_commands(jobs, capsules)
        run_cost = global_limits(catalog, self._call).cost_usd
        self._require_within(run_cost, global_limits(catalog).cost_usd)
        return Plan(self._run_id, request, catalog, executor, capsules, bounds, run_cost, job_costs)

    def _fleet(self, executor: Executor, name: str) -> Plan:
        catalog, request = self._catalog, self._request
        fleet = catalog.fleet(name)
        spec = fleet.spec
        if request.via == "mcp":
            require_fleet(catalog, fleet)
        if not (request.goal or spec.goal):
            raise MurError("E-ARG-001", f"fleet '{name}' has no goal of its own", "pass a goal")
        for member in spec.members:
            _require_needs(catalog.declared(catalog.entry(member)), spec.needs, catalog)
        checker = CHECK_CAPSULE if spec.loop.done_when.startswith("command:") else None
        capsules = {each: catalog.capsule(each) for each in (*spec.members, spec.router, checker) if each}
        bounds = limits_of_fleet(catalog, fleet, self._call, attended=request.attended)
        self._require_within(bounds.cost_usd, limits_of_fleet(catalog, fleet, None).cost_usd)
        shared = dict.fromkeys(capsules, bounds)
        return Plan(self._run_id, request, catalog, executor, capsules, shared, bounds.cost_usd, {}, fleet)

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
                await require_isolable(path, isolation == "worktree")
            elif catalog.home.root.is_relative_to(path):
                what = f"cwd {path} holds $MUR_HOME, so processes cannot list it or add files directly in it"
                self._warnings.append(warning("W-RUN-002", what))
        return checked

    async def _billable_notice(self, capsule: Capsule, bounds: InForce) -> list[str]:
        from mur_mcp.models.prices import describe_rate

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
    for job in jobs:
        if (capsule := capsules[job.agent]).kind == "command":
            task_argv(capsule, job.task)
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
        models += yaml_file.load_optional(ModelsFile, catalog.home.models).value.models.values()
    variables = frozenset(name for capsule in capsules for name in capsule.secret_variables)
    files = {file for capsule in capsules for file in capsule.secret_files}
    if not models:
        return Secrets(variables, tuple(sorted(files)))
    from mur_mcp.models.providers import key_files, key_variables

    files |= {str(file) for model in models for file in key_files(model)}
    files |= {str(capsule.file) for capsule in capsules if capsule.holds_key}
    return Secrets(variables.union(*map(key_variables, models)), tuple(sorted(files)))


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
            "a person approves on the page or with the command that the status shows, "
            f"or the operator sets parallel_jobs.allow_yes in {catalog.home.config}"
        )
        raise Refusal("a calling model may not approve tool calls", remedy)


_SET = "{flag} {value}"


def call_scope(via: Via, run_id: str, limits: Limits) -> Scope:
    argument = _SET if via == "cli" else "{key}={value}"
    return Scope("call", limits, f"{resume_call(via, run_id)} {argument}")


def _in_force(catalog: Catalog, scopes: Iterable[Scope | None], deadline: float, attended: bool) -> InForce:
    overall = Scope("global", catalog.settings.limits, f"mur-mcp limits --global {_SET}")
    return resolve([*filter(None, scopes), overall], default_deadline=deadline, attended=attended)


def limits_of_capsule(
    catalog: Catalog, capsule: Capsule, call: Scope | None, *, attended: bool = False
) -> InForce:
    entry = catalog.find_capsule(capsule.name)
    if entry is None or entry.file != capsule.file:
        change = f"set limits.{{key}}: {{value}} in {str(capsule.file).replace('{', '{{').replace('}', '}}')}"
    else:
        # Alone, a name means the fleet when there is one.
        change = f"mur-mcp {'agent ' * bool(catalog.find_fleet(capsule.name))}limits {capsule.name} {_SET}"
    return _in_force(catalog, [call, Scope("agent", capsule.manifest.limits, change)], JOB_DEADLINE, attended)


def limits_of_fleet(catalog: Catalog, fleet: Fleet, call: Scope | None, *, attended: bool = False) -> InForce:
    own = Scope("fleet", fleet.spec.own_limits, f"mur-mcp limits {fleet.name} {_SET}")
    return _in_force(catalog, [call, own], FLEET_DEADLINE, attended)


def global_limits(catalog: Catalog, call: Scope | None = None) -> InForce:
    return _in_force(catalog, [call], JOB_DEADLINE, False)


def describe_bound(bound: Bound, *, billable: bool) -> dict[str, object]:
    described: dict[str, object] = {"value": bound.value, "source": bound.source}
    if bound.key == "cost_usd" and not billable:
        described["note"] = "does not apply"
    return described


@lru_cache(1)
def storable_environment(variables: tuple[tuple[str, str], ...]) -> str:
    """As JSON, with null for each value that may be a secret."""
    return json.dumps({name: None if withholds(name, value) else value for name, value in variables})


def with_environment(plan: Plan, stored: Mapping[str, str | None] | None) -> Plan:
    """The plan under the environment that its run had, with each secret taken afresh from this server's."""
    remedy = f"resume it from a terminal that is set up for it: {resume_call('cli', plan.run_id)}"
    if stored is None:
        raise MurError(
            "E-ARG-006", "an older mur-mcp made this run, and did not keep its environment", remedy
        )
    secrets = {name for name, value in stored.items() if value is None}
    given = {name for capsule in plan.capsules.values() for name in _variables_given(capsule)}
    if missing := sorted(secrets.intersection((*given, *plan.request.grants.env)) - os.environ.keys()):
        raise MurError("E-ARG-006", f"the run had {', '.join(missing)}, which is not set here", remedy)
    environ = {name: os.environ[name] for name in secrets if name in os.environ}
    return replace(
        plan, environ=environ | {name: value for name, value in stored.items() if value is not None}
    )


def _variables_given(capsule: Capsule) -> list[str]:
    own = capsule.manifest.capabilities.env.allow
    return [*own, *(name for child in capsule.children for name in _variables_given(child))]
