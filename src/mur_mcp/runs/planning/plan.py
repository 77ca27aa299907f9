"""Everything that can be known about a run before a job starts. Whatever is wrong fails here."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mur_mcp.config import checking
from mur_mcp.config.capsule import AGENT_TOOLS, Capsule
from mur_mcp.config.catalog import Catalog, Entry
from mur_mcp.config.cwd import checked_cwd
from mur_mcp.config.fleet import Fleet
from mur_mcp.config.limits import Bound, InForce
from mur_mcp.config.models import Model, ModelsFile
from mur_mcp.errors import CannotStart, MurError, Refusal, warning
from mur_mcp.runs.executor import Executor
from mur_mcp.runs.planning import access, scopes
from mur_mcp.runs.request import JobRequest, RunRequest
from mur_mcp.session.approval import allow_command
from mur_mcp.session.commands import task_argv
from mur_mcp.session.machine import Machine
from mur_mcp.session.seam import Secrets
from mur_mcp.session.workspace.git import Repository

CHECK_CAPSULE = "shell"
_LEAST_FREE_BYTES = 1 << 20


@dataclass
class Plan:
    run_id: str
    request: RunRequest
    catalog: Catalog
    executor: Executor
    capsules: dict[str, Capsule] = field(default_factory=dict)
    # For a batch, each capsule's own; a fleet's members all have the fleet's.
    bounds: dict[str, InForce] = field(default_factory=dict)
    run_cost: Bound | None = None
    cwds: dict[str, Path] = field(default_factory=dict)
    fleet: Fleet | None = None
    secrets: Secrets = field(default_factory=Secrets)
    warnings: list[str] = field(default_factory=list)

    @property
    def billable(self) -> bool:
        return any(capsule.billable or capsule.may_run_fleets for capsule in self.capsules.values())

    async def check(self, machine: Machine, jobs: Sequence[JobRequest], *, nested: bool = False) -> None:
        """`nested` is a fleet that an agent starts, in the agent's own folder and on its budget."""
        request = self.request
        if shutil.disk_usage(self.catalog.home.runs).free < _LEAST_FREE_BYTES:
            raise MurError("E-STO-004", f"the disk that holds {self.catalog.home.private} is full")
        if request.yes and request.via == "mcp":
            access.require_yes(self.catalog)
        if request.fleet is not None:
            self._resolve_fleet(request.fleet)
        else:
            self._resolve_batch(jobs)
        if not nested:
            await self._check_folders(machine, {request.cwd} if request.fleet else {job.cwd for job in jobs})
        for capsule in self.capsules.values():
            self.warnings += [*await self.executor.admit(capsule), *capsule.warnings, *capsule.stale]
            if capsule.billable and not nested:
                self.warnings += await self._billable_notice(machine, capsule)
        self.secrets = _secrets(self.catalog, self.capsules.values())
        self.warnings = list(
            dict.fromkeys([*self.warnings, *self.catalog.config.warnings, *self.catalog.config.stale])
        )

    def _resolve_batch(self, jobs: Sequence[JobRequest]) -> None:
        catalog, request = self.catalog, self.request
        call = scopes.call_scope(request.via, self.run_id, request.limits)
        for name in dict.fromkeys(job.agent for job in jobs):
            entry = (
                Entry(name, "capsule", Path(request.manifest)) if request.manifest else catalog.entry(name)
            )
            if request.via == "mcp":
                access.require_target(catalog, entry)
            self.capsules[name] = capsule = catalog.resolved(entry)
            self.bounds[name] = scopes.for_capsule(catalog, capsule, call, attended=request.attended)
        for job in jobs:
            if self.capsules[job.agent].kind == "command":
                task_argv(self.capsules[job.agent], job.task)
        self._set_run_cost(scopes.globally(catalog, call).cost_usd, scopes.globally(catalog).cost_usd)

    def job_cost(self, capsule: Capsule) -> Bound | None:
        """In a batch an agent's own cap bounds each of its jobs. Only a person's call replaces it."""
        if self.fleet or (self.request.via == "cli" and self.request.limits.cost_usd):
            return None
        if capsule.manifest.limits.cost_usd is None:
            return None
        return scopes.for_capsule(self.catalog, capsule, None).cost_usd

    def _resolve_fleet(self, name: str) -> None:
        catalog, request = self.catalog, self.request
        self.fleet = fleet = catalog.fleet(name)
        spec = fleet.spec
        if request.via == "mcp":
            access.require_fleet(catalog, fleet)
        if not (request.goal or spec.goal):
            raise MurError("E-ARG-001", f"fleet '{name}' has no goal of its own", "pass a goal")
        for member in spec.members:
            _require_needs(catalog.declared(catalog.entry(member)), spec.needs, catalog)
        checker = CHECK_CAPSULE if spec.loop.done_when.startswith("command:") else None
        for capsule_name in filter(None, (*spec.members, spec.router, checker)):
            self.capsules[capsule_name] = catalog.capsule(capsule_name)
        call = scopes.call_scope(request.via, self.run_id, request.limits)
        bounds = scopes.for_fleet(catalog, fleet, call, attended=request.attended)
        self.bounds = dict.fromkeys(self.capsules, bounds)
        self._set_run_cost(bounds.cost_usd, scopes.for_fleet(catalog, fleet, None).cost_usd)
        self.warnings += [*fleet.warnings, *fleet.stale]

    def _set_run_cost(self, in_force: Bound, configured: Bound) -> None:
        if self.request.via == "mcp" and configured.value and (in_force.value or 0) > configured.value:
            what = f"cost_usd {in_force.show()} is above the configured cap of {configured.show()}"
            raise Refusal(
                what, f"a call may only lower it; the operator can run: {configured.command(in_force.show())}"
            )
        self.run_cost = in_force

    async def _check_folders(self, machine: Machine, cwds: set[str | None]) -> None:
        isolated = self.request.isolation == "worktree"
        if None in cwds and isolated:
            raise MurError("E-GIT-001", "isolation 'worktree' needs a cwd")
        for cwd in cwds:
            if cwd is not None:
                self.cwds[cwd] = checked_cwd(cwd, self.catalog.home, self.catalog.settings.roots)
                if self.catalog.home.root.is_relative_to(self.cwds[cwd]) and not isolated:
                    what = (
                        f"cwd {self.cwds[cwd]} holds $MUR_HOME, "
                        "so processes cannot list it or add files directly in it"
                    )
                    self.warnings.append(warning("W-RUN-002", what))
                if isolated:
                    await machine.in_thread(Repository.around, self.cwds[cwd])

    async def _billable_notice(self, machine: Machine, capsule: Capsule) -> list[str]:
        from mur_mcp.llm import describe_rate

        bounds = self.bounds[capsule.name]
        if bounds.cost_usd.value is not None:
            return []
        model = next(model for model in _models([capsule]) if model.billed_as == "usage_billed")
        rate = await machine.in_thread(describe_rate, model)
        return [
            f"⚠ billable, no cost cap — deadline {bounds.deadline.show()}, {model.model} at {rate} · "
            f"set one: pass cost_usd, or {bounds.cost_usd.command('5')}"
        ]


def _require_needs(member: Capsule, needs: Sequence[str], catalog: Catalog) -> None:
    tools = member.tools
    if member.name in catalog.settings.fleet_run.agents and member.policy("fleet_run") != "deny":
        tools = [*tools, "fleet_run"]
    for need in needs:
        # A command or a script works on files directly, without an agent's tools.
        if need not in tools and (member.kind == "agent" or need not in AGENT_TOOLS):
            raise CannotStart(f"{member.name} has no {need}", allow_command(member.name, need))


def _models(capsules: Iterable[Capsule]) -> list[Model]:
    return [model for capsule in capsules for model in (*capsule.models, *_models(capsule.children))]


def _secrets(catalog: Catalog, capsules: Iterable[Capsule]) -> Secrets:
    models = _models(capsules)
    # A broken models.yaml disables agents, not commands.
    with suppress(MurError):
        models += checking.load_optional(ModelsFile, catalog.home.models).value.models.values()
    if not models:
        return Secrets()
    from mur_mcp.llm import key_files, key_variables

    files = {str(file) for model in models for file in key_files(model)}
    files |= {str(capsule.file) for capsule in capsules if capsule.holds_key}
    return Secrets(frozenset().union(*map(key_variables, models)), tuple(sorted(files)))
