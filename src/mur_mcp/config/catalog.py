"""The capsules and fleets that exist. Files are read on each look-up, so edits apply to the next dispatch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

from mur_mcp.config import agent_clis, model_choice, overrides, yaml_file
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
from mur_mcp.config.manifest import ArtifactEntry, ArtifactManifest, Manifest
from mur_mcp.config.models import ModelsFile
from mur_mcp.config.profile import Profile
from mur_mcp.config.settings import Settings
from mur_mcp.config.yaml_file import Checked, S, check, load, load_optional
from mur_mcp.errors import MurError, nearest, quoted, warning

MAX_SPAWN_DEPTH = 3
_HOME_FOLDERS = {"capsules": MANIFEST, "agents": "profile.yaml", "fleets": "fleet.yaml"}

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
        return _first_wins(self._capsule_files(None))

    def fleet_entries(self) -> dict[str, Entry]:
        return _first_wins(self._fleet_files(None))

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
        if entry.origin == "profile":
            profile = load(Profile, entry.file)
            own = Checked(check(Manifest, profile.value.as_manifest(), entry.file).value, profile.warnings)
            loaded = self._overridden(own, entry, "capsules")
            stale = profile.stale + loaded.stale
            return Capsule(entry.name, "agent", "profile", entry.file, loaded.value, loaded.warnings, stale)
        if yaml_file.read(entry.file).get("runtime"):
            return _lone_tool(entry, self._overridden(load(ArtifactManifest, entry.file), entry, "capsules"))
        loaded = self._overridden(load(Manifest, entry.file), entry, "capsules")
        manifest = loaded.value
        component = None if manifest.inference else component_in(entry.file.parent)
        kind: Kind = "agent" if manifest.inference else "script" if component else "command"
        warnings = loaded.warnings + _literal_key_warnings(manifest, entry.file)
        return Capsule(
            entry.name, kind, entry.origin, entry.file, manifest, warnings, loaded.stale, component
        )

    def capsule(self, name: str) -> Capsule:
        return self.resolved(self.entry(name))

    def resolved(self, entry: Entry, parents: tuple[str, ...] = ()) -> Capsule:
        capsule = self.declared(entry)
        manifest, lineage = capsule.manifest, (*parents, entry.name)
        _refuse_the_unrunnable(capsule)
        if entry.name in parents or len(parents) > MAX_SPAWN_DEPTH:
            what = f"spawn.allow loops or nests deeper than {MAX_SPAWN_DEPTH}: {' → '.join(lineage)}"
            raise MurError("E-MAN-003", what, f"shorten the chain in {entry.file}", entry.file.name)
        declared = tuple(
            find_artifact(item, entry.file.parent, self.home.artifacts)
            for item in manifest.artifacts
            if item.runtime != "driver"
        )
        children = tuple(
            self.resolved(self.entry(name), lineage) for name in manifest.capabilities.spawn.allow
        )
        capsule = replace(capsule, artifacts=capsule.artifacts + declared, children=children)
        if manifest.inference is None:
            return capsule
        return replace(
            capsule,
            models=model_choice.choose(
                manifest, manifest.inference, self.home, self.settings.default_model, self._manifest_named
            ),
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
            what = (
                f"done_when {quoted(spec.loop.done_when)} needs a router to judge it, and the fleet has none"
            )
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

    def _manifest_named(self, name: str) -> Manifest | None:
        entry = self.find_capsule(name)
        return self.declared(entry).manifest if entry else None

    def _models_warnings(self) -> tuple[str, ...]:
        # An agent that takes a model from a broken file has been refused by now.
        with suppress(MurError):
            return load_optional(ModelsFile, self.home.models).warnings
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
            yaml_file.refuse_bad_folder_name(entry.file.parent)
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
        if self.home.artifacts.is_dir():
            yield from (entry for entry in self._installed() if name in (None, entry.name))
        # An agent CLI that is absent is not listed; asked for by name, it says what is missing.
        bundled, overridden = _within(BUNDLED, MANIFEST, "bundled", name), {}
        # A broken config.yaml refuses work, but hides no entry.
        with suppress(MurError):
            overridden = self.settings.capsules
        yield from (each for each in bundled if name or agent_clis.offered(each.name, overridden))

    def _installed(self) -> Iterator[Entry]:
        for stored in sorted(self.home.artifacts.iterdir()):
            folder = installed(self.home.artifacts, stored.name.replace("+", "/"))
            if folder and _runs_alone(folder / MANIFEST):
                yield Entry(stored.name.rpartition("+")[2], "installed", folder / MANIFEST)

    def _fleet_files(self, name: str | None) -> Iterator[Entry]:
        for folder in (self.home.root / "fleets", *self.extra_folders):
            yield from _within(folder, "fleet.yaml", "capsule", name)
        yield from _within(BUNDLED, "fleet.yaml", "bundled", name)


def _within(folder: Path, file_name: str, origin: Origin, name: str | None) -> Iterator[Entry]:
    return (Entry(file.parent.name, origin, file) for file in yaml_file.files_named(file_name, folder, name))


def _first_wins(entries: Iterator[Entry]) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for entry in entries:
        found.setdefault(entry.name, entry)
    return found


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
    manifest = Manifest(
        name=own.name,
        version=own.version,
        description=own.description,
        capabilities=own.capabilities,
        limits=own.limits,
    )
    return Capsule(entry.name, "tool", entry.origin, entry.file, manifest, loaded.warnings, artifacts=(tool,))


def _refuse_the_unrunnable(capsule: Capsule) -> None:
    file = capsule.file
    if capsule.manifest.lifecycle.task_acceptance == "none":
        what = "lifecycle.task_acceptance is none, and every job is a task"
        raise MurError("E-MAN-004", what, f"remove it from {file}", file.name)
    if capsule.kind == "command" and not capsule.manifest.capabilities.shell.allow:
        remedy = f"add capabilities.shell.allow or `inference:` to {file}, or put a .wasm beside it"
        raise MurError("E-RUN-004", "there is nothing to run", remedy, file.name)


def _literal_key_warnings(manifest: Manifest, file: Path) -> tuple[str, ...]:
    holders = [manifest.inference, *(entry.gateway for entry in manifest.artifacts)]
    keys = [holder.api_key.get_secret_value() for holder in holders if holder and holder.api_key]
    if all(model_choice.VARIABLE.fullmatch(key) for key in keys):
        return ()
    return (warning("W-SEC-004", "api_key is written in the file", file=file.name),)
