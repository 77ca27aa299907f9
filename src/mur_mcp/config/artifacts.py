"""Finding the tools, hooks and skills that a manifest declares."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from mur_mcp.config import checking, finding
from mur_mcp.config.capabilities import Capabilities
from mur_mcp.config.limits import Limits
from mur_mcp.config.manifest import ArtifactEntry
from mur_mcp.config.section import Section
from mur_mcp.errors import MurError, quoted

MANIFEST = "murmur.yaml"
NAME = finding.NAME
_SCOPED_NAME = re.compile(f"({finding.WORD}/)?{finding.WORD}")
_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}")


def _matching(pattern: re.Pattern[str]) -> AfterValidator:
    def check(text: str) -> str:
        if not pattern.fullmatch(text):
            raise ValueError(f"{quoted(text)} must be letters, digits, '.', '_' and '-'")
        return text

    return AfterValidator(check)


def _schema(value: Any) -> Any:
    """It goes into every list of tools, so it must be plain JSON."""
    schema = json.loads(value) if isinstance(value, str) else value
    json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    return schema


class ArtifactManifest(Section):
    """The murmur.yaml of a tool, hook or skill."""

    open_ended = True

    name: Annotated[str, _matching(_SCOPED_NAME)]
    version: Annotated[str, _matching(_VERSION)]
    runtime: Literal["tool", "wasm", "native", "driver", "hook", "skill"] | None = None
    implementation: Literal["wasm", "native"] = "wasm"
    description: str = ""
    input_schema: Annotated[dict[str, Any], BeforeValidator(_schema)] = Field(default_factory=dict)
    requires_files: tuple[str, ...] = ()
    binding: str | tuple[str, ...] | None = None
    execution_mode: Literal["blocking", "async"] = "blocking"
    commit_policy: str = "none"
    # These two hold for the tool as a target by itself; inside a capsule, that capsule's apply.
    capabilities: Capabilities = Field(default_factory=Capabilities)
    limits: Limits = Field(default_factory=Limits)

    @property
    def native(self) -> bool:
        return "native" in (self.implementation, self.runtime)


@dataclass(frozen=True)
class Artifact:
    """A declared tool, hook or skill, with its files found."""

    role: Literal["tool", "hook", "skill"]
    entry: ArtifactEntry
    manifest: ArtifactManifest
    folder: Path
    # The component, the native program or the skill's text.
    payload: Path

    @property
    def name(self) -> str:
        """What a model calls it: the name without its scope."""
        return self.entry.name.rpartition("/")[2]


def store_name(name: str) -> str:
    return name.replace("/", "+")


def component_in(folder: Path) -> Path | None:
    """capsule.wasm, or the folder's only component."""
    found = sorted(folder.glob("*.wasm"))
    if len(found) <= 1:
        return next(iter(found), None)
    if folder / "capsule.wasm" in found:
        return folder / "capsule.wasm"
    raise MurError("E-RUN-004", f"{folder} holds {len(found)} components", "name the one to run capsule.wasm")


def installed(store: Path, name: str, version: str | None = None) -> Path | None:
    """The folder of that version, or of the highest."""
    if not _SCOPED_NAME.fullmatch(name):
        return None
    folders = [file.parent for file in (store / store_name(name)).glob(f"[!.]*/{MANIFEST}")]
    wanted = [folder for folder in folders if version in (None, folder.name)]
    return max(wanted, key=lambda folder: [int(n) for n in re.findall("[0-9]+", folder.name)], default=None)


def payload_of(manifest: ArtifactManifest, folder: Path) -> Path:
    """The file to run or read, which must be there along with every file the manifest requires."""
    if manifest.runtime == "skill":
        payload = next(
            (file for file in folder.iterdir() if file.name.lower() == "skill.md"), folder / "skill.md"
        )
    elif manifest.native:
        payload = folder / "bin" / manifest.name.rpartition("/")[2]
    else:
        payload = component_in(folder) or folder / "capsule.wasm"
    for needed in (payload, *(folder / name for name in manifest.requires_files)):
        if not needed.exists():
            raise MurError("E-ART-001", f"artifact {quoted(manifest.name)} lacks {needed}")
    return payload


def resolve(entry: ArtifactEntry, capsule_folder: Path, store: Path) -> Artifact:
    role: Literal["tool", "hook", "skill"] = "tool"
    if entry.runtime == "hook" or entry.runtime == "skill":
        role = entry.runtime
    place = (
        (capsule_folder / entry.source).resolve()
        if entry.source
        else installed(store, entry.name, entry.version)
    )
    if place is None:
        raise MurError(
            "E-RUN-008", f"artifact {quoted(entry.name)} {entry.version or '(any)'} is not installed"
        )
    if not place.exists():
        raise MurError(
            "E-RUN-008", f"the source of {quoted(entry.name)} is missing: {place}", "correct `source:`"
        )
    if role == "skill" and not (place / MANIFEST).exists():
        manifest = ArtifactManifest.model_construct(name=entry.name, version="0", runtime="skill")
        if place.is_file():
            return Artifact(role, entry, manifest, place.parent, place)
    else:
        manifest = checking.load(ArtifactManifest, place / MANIFEST).value
    return Artifact(role, entry, manifest, place, payload_of(manifest, place))
