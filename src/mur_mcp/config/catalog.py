"""The capsules and fleets that exist. Files are read on each look-up, so edits apply to the next dispatch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mur_mcp.config import artifacts, checking, model_choice, yaml_file
from mur_mcp.config.artifacts import MANIFEST, NAME, Artifact, ArtifactManifest
from mur_mcp.config.capsule import Capsule, Kind, Origin
from mur_mcp.config.checking import Checked, S
from mur_mcp.config.fleet import DEFAULT_ROUTER, Fleet, FleetFile
from mur_mcp.config.home import BUNDLED, Home
from mur_mcp.config.manifest import ArtifactEntry, Inference, Manifest
from mur_mcp.config.profile import Profile
from mur_mcp.config.settings import Settings
from mur_mcp.errors import MurError, nearest, quoted, warning

MAX_SPAWN_DEPTH = 3
MAX_PROMPT_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    name: str
    origin: Origin
    file: Path


class Catalog:
    def __init__(self, home: Home, extra_folders: Sequence[Path] = ()) -> None:
        self.home, self.extra_folders = home, tuple(extra_folders)

    @cached_property
    def config(self) -> Checked[Settings]:
        return checking.load_optional(Settings, self.home.config)

    @property
    def settings(self) -> Settings:
        return self.config.value

    def capsule_entries(self) -> dict[str, Entry]:
        return _first_wins(self._capsule_files(None))

    def fleet_entries(self) -> dict[str, Entry]:
        return _first_wins(self._fleet_files(None))

    def find_capsule(self, name: str) -> Entry | None:
        return next(self._capsule_files(name), None) if NAME.fullmatch(name) else None

    def find_fleet(self, name: str) -> Entry | None:
        return next(self._fleet_files(name), None) if NAME.fullmatch(name) else None

    def entry(self, name: str) -> Entry:
        if found := self.find_capsule(name):
            return found
        raise MurError("E-ARG-002", f"no capsule named {quoted(name)}", nearest(name, self.capsule_entries()))

    def declared(self, entry: Entry) -> Capsule:
        """The capsule as its file describes it, before its models, prompts and artifacts are found."""
        if entry.origin == "profile":
            profile = checking.load(Profile, entry.file)
            manifest = checking.check(Manifest, profile.value.as_manifest(), entry.file).value
            return Capsule(
                entry.name, "agent", "profile", entry.file, manifest, profile.warnings, profile.stale
            )
        if yaml_file.read(entry.file).get("runtime"):
            return _lone_tool(entry, self._load(ArtifactManifest, entry, self.settings.capsules))
        loaded = self._load(Manifest, entry, self.settings.capsules)
        manifest = loaded.value
        component = None if manifest.inference else artifacts.component_in(entry.file.parent)
        kind: Kind = "agent" if manifest.inference else "script" if component else "command"
        warnings = loaded.warnings + model_choice.literal_key_warnings(manifest, entry.file)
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
            artifacts.resolve(item, entry.file.parent, self.home.artifacts)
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
            models=model_choice.choose(manifest, manifest.inference, self.home, self.settings.default_model),
            system_prompt=_system_prompt(capsule, manifest.inference),
            may_run_fleets=entry.name in self.settings.fleet_run.agents,
        )

    def fleet(self, name: str) -> Fleet:
        entry = self.find_fleet(name)
        if entry is None:
            raise MurError("E-ARG-002", f"no fleet named {quoted(name)}", nearest(name, self.fleet_entries()))
        loaded = self._load(FleetFile, entry, self.settings.fleets)
        spec, warnings = loaded.value, loaded.warnings
        if spec.router in (None, DEFAULT_ROUTER):
            spec = spec.model_copy(update={"router": self.find_capsule(DEFAULT_ROUTER) and DEFAULT_ROUTER})
        if spec.loop.trigger != "manual":
            what = f"loop.trigger {quoted(spec.loop.trigger)} is not implemented"
            warnings += (warning("W-MAN-001", what, "a fleet runs only when called", entry.file.name),)
        return Fleet(name, entry.file, entry.origin == "bundled", spec, warnings, loaded.stale)

    def _load(self, model: type[S], entry: Entry, overrides: dict[str, dict[str, Any] | None]) -> Checked[S]:
        if entry.origin in ("bundled", "installed") and (override := overrides.get(entry.name)):
            return checking.check(
                model, yaml_file.merged(yaml_file.read(entry.file), override), self.home.config
            )
        return checking.load(model, entry.file)

    def _capsule_files(self, name: str | None) -> Iterator[Entry]:
        yield from _within(self.home.root / "capsules", MANIFEST, "capsule", name)
        yield from _within(self.home.root / "agents", "profile.yaml", "profile", name)
        for folder in self.extra_folders:
            yield from _within(folder, MANIFEST, "capsule", name)
        if self.home.artifacts.is_dir():
            yield from (entry for entry in self._installed() if name in (None, entry.name))
        yield from _within(BUNDLED, MANIFEST, "bundled", name)

    def _installed(self) -> Iterator[Entry]:
        for stored in sorted(self.home.artifacts.iterdir()):
            folder = artifacts.installed(self.home.artifacts, stored.name.replace("+", "/"))
            if folder and _runs_alone(folder / MANIFEST):
                yield Entry(stored.name.rpartition("+")[2], "installed", folder / MANIFEST)

    def _fleet_files(self, name: str | None) -> Iterator[Entry]:
        for folder in (self.home.root / "fleets", *self.extra_folders):
            yield from _within(folder, "fleet.yaml", "capsule", name)
        yield from _within(BUNDLED, "fleet.yaml", "bundled", name)


def _within(folder: Path, file_name: str, origin: Origin, name: str | None) -> Iterator[Entry]:
    for file in [folder / name / file_name] if name else sorted(folder.glob(f"*/{file_name}")):
        if NAME.fullmatch(file.parent.name) and file.exists():
            yield Entry(file.parent.name, origin, file)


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
    tool = Artifact("tool", ArtifactEntry(name=own.name), own, folder, artifacts.payload_of(own, folder))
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


def _system_prompt(capsule: Capsule, inference: Inference) -> str:
    if name := inference.system_prompt_artifact:
        file = next((artifact.payload for artifact in capsule.artifacts if artifact.entry.name == name), None)
        if file is None:
            what = f"system_prompt_artifact {quoted(name)} is not among `artifacts`"
            raise MurError("E-RUN-009", what, f"declare it in {capsule.file}", capsule.file.name)
    elif inference.system_prompt_file:
        file = capsule.file.parent / inference.system_prompt_file
    else:
        return inference.system_prompt or ""
    return read_prompt(file)


def read_prompt(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_PROMPT_BYTES or not file.is_file():
            raise MurError("E-RUN-009", f"{file} is not a text file of at most 1 MiB")
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise MurError("E-RUN-009", f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise MurError("E-RUN-009", f"{file} is not UTF-8 text", "save it as UTF-8") from None
