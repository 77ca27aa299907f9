"""The capsules and fleets that exist, and the models that an agent uses.

Files are read on each look-up, so edits apply to the next dispatch.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

from pydantic import SecretStr

from mur_mcp.config import agent_clis, overrides, yaml_file
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import (
    MANIFEST,
    Artifact,
    Capsule,
    Kind,
    Origin,
    component_in,
    find_artifact,
    installed,
    payload_of,
    system_prompt,
)
from mur_mcp.config.fleet import DEFAULT_ROUTER, Fleet, FleetFile
from mur_mcp.config.home import BUNDLED, Home
from mur_mcp.config.manifest import ArtifactEntry, ArtifactManifest, Inference, Manifest, ModelSizes, Upstream
from mur_mcp.config.models import AGENT_CLIS, Model, ModelsFile
from mur_mcp.config.profile import Profile
from mur_mcp.config.settings import Settings
from mur_mcp.config.yaml_file import Checked, S, check, load, load_optional
from mur_mcp.errors import MurError, nearest, quoted, warning

MAX_SPAWN_DEPTH = 3
_HOME_FOLDERS = {"capsules": MANIFEST, "agents": "profile.yaml", "fleets": "fleet.yaml"}

# Where no such artifact is there, these drivers mean our own clients.
_OWN_DRIVERS = (
    "murmur-driver-openai",
    "murmur-driver-anthropic",
    "murmur/driver-openai",
    "murmur/driver-anthropic",
)
_MODEL_FOR_KEY = {"anthropic": "claude-sonnet-5-5", "openai": "gpt-5.5"}
VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")

_NO_MODEL = """\
set ANTHROPIC_API_KEY or OPENAI_API_KEY in the server's environment, or add these lines.
To {home.models}:
models:
  local: {{provider: ollama, model: qwen3-coder}}
To {home.config}:
default_model: local"""

Overridable = Literal["capsules", "fleets"]


@dataclass(frozen=True)
class Entry:
    """A name in the catalog, and the file that it stands for."""

    name: str
    origin: Origin
    file: Path


class Catalog:
    """One look at the settings, capsules and fleets of a home. It only reads.

    config.yaml is read once for each Catalog, so make a new one for each request.
    """

    def __init__(self, home: Home, extra_folders: Sequence[Path] = ()) -> None:
        self.home, self.extra_folders = home, tuple(extra_folders)

    @cached_property
    def _config_file(self) -> Checked[Settings]:
        return load_optional(Settings, self.home.config)

    @cached_property
    def config(self) -> Checked[Settings]:
        warnings = self._config_file.warnings
        for key in get_args(Overridable):
            if given := getattr(self.settings, key):
                warnings += tuple(overrides.unmatched(key, given, self._names(key), self.home.config))
        return replace(self._config_file, warnings=warnings)

    @property
    def settings(self) -> Settings:
        return self._config_file.value

    def capsule_entries(self) -> dict[str, Entry]:
        return _by_name(self._capsule_files(None))

    def fleet_entries(self) -> dict[str, Entry]:
        return _by_name(self._fleet_files(None))

    def find_capsule(self, name: str) -> Entry | None:
        return next(self._capsule_files(name), None) if name else None

    def find_fleet(self, name: str) -> Entry | None:
        return next(self._fleet_files(name), None) if name else None

    def entry(self, name: str) -> Entry:
        if found := self.find_capsule(name):
            return found
        raise self._absent("capsule", name, self.capsule_entries())

    def declared(self, entry: Entry) -> Capsule:
        """The capsule as its file describes it, before its models, prompts and artifacts are found."""
        self._require_well_named(entry)
        name, origin, file = entry.name, entry.origin, entry.file
        if origin == "profile":
            profile = load(Profile, file)
            converted = check(Manifest, profile.value.as_manifest(), file).value
            own = Checked(converted, profile.warnings, profile.stale)
        elif yaml_file.read(file).get("runtime"):
            return _lone_tool(entry, self._overridden(load(ArtifactManifest, file), entry, "capsules"))
        else:
            own = load(Manifest, file)
        loaded = self._overridden(own, entry, "capsules")
        manifest = loaded.value
        component = None if manifest.inference else component_in(entry.file.parent)
        kind: Kind = "agent" if manifest.inference else "script" if component else "command"
        warnings = loaded.warnings + _key_warnings(manifest, file)
        return Capsule(name, kind, origin, file, manifest, warnings, loaded.stale, component)

    def capsule(self, name: str) -> Capsule:
        return self.resolved(self.entry(name))

    def resolved(self, entry: Entry, parents: tuple[str, ...] = ()) -> Capsule:
        capsule = self.declared(entry)
        manifest, lineage = capsule.manifest, (*parents, entry.name)
        _refuse_the_unrunnable(capsule)
        if entry.name in parents or len(parents) > MAX_SPAWN_DEPTH:
            what = f"spawn.allow loops or nests deeper than {MAX_SPAWN_DEPTH}: {' → '.join(lineage)}"
            raise MurError("E-MAN-003", what, f"shorten the chain in {entry.file}", entry.file.name)
        listed = (
            item for item in manifest.artifacts if item.runtime != "driver" or self._runs(item, manifest)
        )
        declared = tuple(find_artifact(item, entry.file.parent, self.home.artifacts) for item in listed)
        children = tuple(self.resolved(self.entry(n), lineage) for n in manifest.capabilities.spawn.allow)
        capsule = replace(capsule, artifacts=capsule.artifacts + declared, children=children)
        if manifest.inference is None:
            return capsule
        return replace(
            capsule,
            models=self._chain(capsule),
            system_prompt=system_prompt(capsule, manifest.inference),
            may_run_fleets=entry.name in self.settings.fleet_run.agents,
            warnings=capsule.warnings + self._models_warnings(),
        )

    def fleet(self, name: str) -> Fleet:
        entry = self.find_fleet(name)
        if entry is None:
            raise self._absent("fleet", name, self.fleet_entries())
        self._require_well_named(entry)
        loaded = self._overridden(load(FleetFile, entry.file), entry, "fleets")
        spec, warnings = loaded.value, loaded.warnings
        if spec.router in (None, DEFAULT_ROUTER):
            spec = spec.model_copy(update={"router": self.find_capsule(DEFAULT_ROUTER) and DEFAULT_ROUTER})
        if spec.loop.needs_router and not spec.router:
            what = f"done_when {quoted(spec.loop.done_when)} needs a router to judge it, and there is none"
            remedy = f"write `command:LINE` or `marker:TEXT`, or name a router, in {entry.file}"
            raise MurError("E-MAN-003", what, remedy, entry.file.name)
        if spec.loop.trigger != "manual":
            what = f"loop.trigger {quoted(spec.loop.trigger)} is not implemented"
            warnings += (warning("W-MAN-001", what, "a fleet runs only when called", entry.file.name),)
        return Fleet(name, entry.file, entry.origin == "bundled", spec, warnings, loaded.stale)

    def problems(self) -> list[str]:
        """Every file and setting that has no effect as it stands, with the reason."""
        lines = [*self.config.warnings]
        for path, place in self._unread_files():
            lines.append(warning("W-SEC-019", f"{path} is not read", f"save it as {place}"))
        loaders: list[Callable[[], Checked[ModelsFile] | Capsule | Fleet]] = [
            partial(load_optional, ModelsFile, self.home.models),
            *(partial(self.declared, entry) for entry in self.capsule_entries().values()),
            *(partial(self.fleet, name) for name in self.fleet_entries()),
        ]
        for loader in loaders:
            try:
                lines += loader().warnings
            except MurError as error:
                lines.append(str(error))
        return list(dict.fromkeys(lines))

    def _runs(self, driver: ArtifactEntry, manifest: Manifest) -> bool:
        """Whether the agent speaks to its model through that driver's component."""
        inference = manifest.inference
        if not (inference and inference.transport == "http" and inference.driver.artifact == driver.name):
            return False
        there = driver.source or installed(self.home.artifacts, driver.name, driver.version)
        return bool(there or not driver.name.endswith(_OWN_DRIVERS))

    def _chain(self, capsule: Capsule) -> tuple[Model, ...]:
        """An agent's model, then its fallbacks."""
        manifest, inference = capsule.manifest, capsule.inference
        variables = manifest.capabilities.env.allow
        if inference.transport != "http":
            return (agent_clis.cli_model(inference, variables),)
        if inference.model and not inference.model_ref:
            first = _as_cli(_declared(capsule, inference.model), variables)
        elif name := inference.model_ref or self.settings.default_model:
            first = self._model_or_cli(name, variables)
        else:
            first = _from_environment(manifest, self.home)
        for driver in capsule.artifacts_of("driver"):
            first = _served_by(driver, first, capsule.file)
        if isinstance(first, CliModel):
            return (first.model_copy(update={"command": inference.command or first.command}),)
        chain = (first, *map(self._model, inference.fallback_chain))
        sizes = {"max_tokens": inference.max_tokens, "context_window": manifest.context.max_tokens}
        return tuple(model.model_copy(update={key: n for key, n in sizes.items() if n}) for model in chain)

    @cached_property
    def _models(self) -> Checked[ModelsFile]:
        return load_optional(ModelsFile, self.home.models)

    def _model(self, name: str, others: Iterable[str] = ()) -> Model:
        if name not in (models := self._models.value.models):
            remedy = f"{nearest(name, [*models, *others])} ({self.home.models})"
            raise MurError("E-RUN-005", f"no model named {quoted(name)}", remedy, self.home.models.name)
        return models[name]

    def _model_or_cli(self, name: str, variables: tuple[str, ...]) -> Model:
        """A key of models.yaml, or else a capsule that drives an agent CLI."""
        entry = None if name in self._models.value.models else self.find_capsule(name)
        named = self.declared(entry).manifest if entry else None
        if named and named.inference and named.inference.transport != "http":
            return agent_clis.cli_model(named.inference, variables + named.capabilities.env.allow)
        return _as_cli(self._model(name, agent_clis.NAMES), variables)

    def _models_warnings(self) -> tuple[str, ...]:
        # An agent that takes a model from a broken file has been refused by now.
        with suppress(MurError):
            return self._models.warnings
        return ()

    def _unread_files(self) -> Iterator[tuple[Path, str]]:
        """Each with the place where it would be read."""
        for folder, file_name in _HOME_FOLDERS.items():
            for path in yaml_file.unread_files(file_name, self.home.root / folder):
                yield path, f"{folder}/NAME/{file_name}"

    def _absent(self, kind: str, name: str, known: Collection[str]) -> MurError:
        remedy = nearest(name, known)
        for path, place in self._unread_files():
            if name in (path.stem, path.parent.name):
                remedy = f"{path} is not read: save it as {place}"
        return MurError("E-ARG-002", f"no {kind} named {quoted(name)}", remedy)

    def _require_well_named(self, entry: Entry) -> None:
        # A file that a person names on the command line may be called anything, and lie anywhere.
        if entry.origin in ("capsule", "profile") and self._is_listed(entry):
            if not yaml_file.NAME.fullmatch(entry.name):
                what = f"the folder {quoted(entry.name)} is not named with letters, digits, '.', '_' and '-'"
                raise MurError("E-MAN-003", what, f"rename {entry.file.parent}, to at most 64 of those")
            yaml_file.refuse_misnamed(entry.file)

    def _is_listed(self, entry: Entry) -> bool:
        return entry in (self.find_capsule(entry.name), self.find_fleet(entry.name))

    def _names(self, key: Overridable) -> Collection[str]:
        return self.capsule_entries() if key == "capsules" else self.fleet_entries()

    def _overridden(self, own: Checked[S], entry: Entry, key: Overridable) -> Checked[S]:
        given = getattr(self.settings, key)
        if not given or not self._is_listed(entry):
            return own
        overrides.refuse_if_misspelt(key, given, self._names(key), entry.name, self.home.config)
        override = given.get(entry.name)
        return overrides.applied(own, override, self.home.config) if override else own

    def _capsule_files(self, name: str | None) -> Iterator[Entry]:
        yield from _within(self.home.root / "capsules", MANIFEST, "capsule", name)
        yield from _within(self.home.root / "agents", "profile.yaml", "profile", name)
        for folder in self.extra_folders:
            yield from _within(folder, MANIFEST, "capsule", name)
        for stored in yaml_file.names_in(self.home.artifacts):
            short = stored.rpartition("+")[2]
            place = name in (None, short) and installed(self.home.artifacts, stored.replace("+", "/"))
            if place and _runs_alone(place / MANIFEST):
                yield Entry(short, "installed", place / MANIFEST)
        # An agent CLI that is absent is not listed; asked for by name, it says what is missing.
        bundled, overridden = _within(BUNDLED, MANIFEST, "bundled", name), {}
        # A broken config.yaml refuses work, but hides no entry.
        with suppress(MurError):
            overridden = self.settings.capsules
        yield from (each for each in bundled if name or agent_clis.offered(each.name, overridden))

    def _fleet_files(self, name: str | None) -> Iterator[Entry]:
        for folder in (self.home.root / "fleets", *self.extra_folders):
            yield from _within(folder, "fleet.yaml", "capsule", name)
        yield from _within(BUNDLED, "fleet.yaml", "bundled", name)


def _within(folder: Path, file_name: str, origin: Origin, name: str | None) -> Iterator[Entry]:
    return (Entry(file.parent.name, origin, file) for file in yaml_file.files_named(file_name, folder, name))


def _by_name(entries: Iterator[Entry]) -> dict[str, Entry]:
    """The first of each name."""
    found: dict[str, Entry] = {}
    return {entry.name: found.setdefault(entry.name, entry) for entry in entries}


def _runs_alone(file: Path) -> bool:
    try:
        return yaml_file.read(file).get("runtime") not in ("hook", "skill", "driver")
    except MurError:
        return True  # listed, so that the catalog shows why it is broken


def _lone_tool(entry: Entry, loaded: Checked[ArtifactManifest]) -> Capsule:
    own = loaded.value
    if not _runs_alone(entry.file):
        what = f"a {own.runtime} does not run by itself"
        raise MurError("E-MAN-003", what, "list it under a capsule's `artifacts`", entry.file.name)
    folder = entry.file.parent
    tool = Artifact("tool", ArtifactEntry(name=own.name), own, folder, payload_of(own, folder))
    manifest = Manifest(**{key: value for key, value in own if key in Manifest.model_fields})
    return Capsule(entry.name, "tool", entry.origin, entry.file, manifest, loaded.warnings, artifacts=(tool,))


def _refuse_the_unrunnable(capsule: Capsule) -> None:
    file = capsule.file
    if capsule.manifest.lifecycle.task_acceptance == "none":
        what = "lifecycle.task_acceptance is none, and every job is a task"
        raise MurError("E-MAN-004", what, f"remove it from {file}", file.name)
    if capsule.kind == "command" and not capsule.manifest.capabilities.shell.allow:
        remedy = f"add capabilities.shell.allow or `inference:` to {file}, or put a .wasm beside it"
        raise MurError("E-RUN-004", "there is nothing to run", remedy, file.name)


def _key_warnings(manifest: Manifest, file: Path) -> tuple[str, ...]:
    holders = [manifest.inference, *(entry.gateway for entry in manifest.artifacts)]
    keys = [holder.api_key.get_secret_value() for holder in holders if holder and holder.api_key]
    found = []
    if not all(map(VARIABLE.fullmatch, keys)):
        found.append(warning("W-SEC-004", "api_key is written in the file", file=file.name))
    if any(entry.gateway and entry.runtime != "driver" for entry in manifest.artifacts):
        what = "`gateway` is implemented only for a driver"
        found.append(warning("W-MAN-001", what, "give a tool its key with capabilities.secrets", file.name))
    return tuple(found)


def _as_cli(model: Model, variables: tuple[str, ...]) -> Model:
    """`provider: claude` or `codex` without an address is that program, at the entry's prices."""
    if model.provider not in AGENT_CLIS or model.base_url:
        return model
    cli = agent_clis.cli_model(Inference(transport="process", command=model.provider), variables)
    return cli.model_copy(update=model.model_dump(exclude_unset=True))


def _served_by(driver: Artifact, model: Model, file: Path) -> Model:
    """The model with the sizes that its driver declares, where nothing else sets them."""
    if not model.base_url:
        what = f"the driver {quoted(driver.entry.name)} has no address for its model"
        raise MurError("E-MAN-001", what, f"set inference.model and inference.endpoint in {file}", file.name)
    known = driver.manifest.models.get(model.model, ModelSizes())
    sizes = {"max_tokens": known.max_output_tokens, "context_window": known.context_window}
    return model.model_copy(update={key: getattr(model, key) or size for key, size in sizes.items()})


def _declared(capsule: Capsule, name: str) -> Model:
    inference, runs_driver = capsule.inference, capsule.artifacts_of("driver")
    driver, provider = inference.driver.artifact, inference.provider
    if driver and not (runs_driver or driver.endswith(_OWN_DRIVERS)):
        what = f"the driver {quoted(driver)} is not among `artifacts`"
        raise MurError(
            "E-RUN-006", what, f"add {{name: {driver}, runtime: driver}} to them in {capsule.file}"
        )
    if driver and not (runs_driver and provider):
        # Prices are listed by provider, and Murmur names each driver for its own.
        provider = driver.rpartition("/")[2].rpartition("driver-")[2] or driver
    if provider is None:
        remedy = "set inference.model_ref, or inference.provider"
        raise MurError("E-RUN-005", f"no driver is set for model {quoted(name)}", remedy)
    entry = next((entry for entry in capsule.manifest.artifacts if entry.name == driver), None)
    gateway = (entry and entry.gateway) or Upstream()
    # A component finds its settings in its environment.
    params = {} if runs_driver else {**(entry.config if entry else {}), **inference.driver.config}
    return Model(
        provider=provider,
        model=name,
        base_url=gateway.endpoint or inference.endpoint,
        secret=_reference(gateway.api_key or inference.api_key),
        params=params,
        # Only the CLI itself is on a subscription, whatever a driver is called.
        billing="usage_billed" if runs_driver and provider in AGENT_CLIS else None,
    )


def _reference(key: SecretStr | None) -> SecretStr | None:
    if key is None:
        return None
    variable = VARIABLE.fullmatch(key.get_secret_value())
    return SecretStr(f"env:{variable[1]}" if variable else f"text:{key.get_secret_value()}")


def _from_environment(manifest: Manifest, home: Home) -> Model:
    for provider, name in _MODEL_FOR_KEY.items():
        if os.environ.get(variable := f"{provider.upper()}_API_KEY"):
            base_url, key = os.environ.get(f"{provider.upper()}_BASE_URL"), SecretStr(f"env:{variable}")
            return Model(provider=provider, model=name, base_url=base_url, secret=key)
    remedy = ".\nOr ".join([*agent_clis.selecting_lines(home), _NO_MODEL.format(home=home)])
    raise MurError("E-RUN-005", f"no model is configured for {quoted(manifest.name)}", remedy)
