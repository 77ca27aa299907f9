"""Which models an agent uses."""

import os
import re
from collections.abc import Callable, Iterable

from pydantic import SecretStr

from mur_mcp.config import agent_clis, yaml_file
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.home import Home
from mur_mcp.config.manifest import Gateway, Inference, Manifest
from mur_mcp.config.models import AGENT_CLIS, Model, ModelsFile
from mur_mcp.errors import MurError, nearest, quoted

ManifestFinder = Callable[[str], Manifest | None]

_DRIVERS = {"murmur-driver-openai": "openai", "murmur-driver-anthropic": "anthropic"}
_MODEL_FOR_KEY = {"anthropic": "claude-sonnet-5-5", "openai": "gpt-5.5"}
VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")

_NO_MODEL = """\
set ANTHROPIC_API_KEY or OPENAI_API_KEY in the server's environment, or add these lines.
To {home.models}:
models:
  local: {{provider: ollama, model: qwen3-coder}}
To {home.config}:
default_model: local"""


def choose(
    manifest: Manifest,
    inference: Inference,
    home: Home,
    default: str | None,
    capsule_named: ManifestFinder,
) -> tuple[Model, ...]:
    variables = manifest.capabilities.env.allow
    if inference.transport != "http":
        return (agent_clis.cli_model(inference, variables),)
    if inference.model_ref:
        first = _named(inference.model_ref, home, capsule_named, variables)
    elif inference.model:
        first = _as_cli(_declared(manifest, inference, inference.model), variables)
    elif default:
        first = _named(default, home, capsule_named, variables)
    else:
        first = _from_environment(manifest, home)
    if isinstance(first, CliModel):
        return (first.model_copy(update={"command": inference.command or first.command}),)
    chain = (first, *(_listed(name, home) for name in inference.fallback_chain))
    sizes = {"max_tokens": inference.max_tokens, "context_window": manifest.context.max_tokens}
    return tuple(model.model_copy(update={key: n for key, n in sizes.items() if n}) for model in chain)


def _models(home: Home) -> dict[str, Model]:
    return yaml_file.load_optional(ModelsFile, home.models).value.models


def _listed(name: str, home: Home, others: Iterable[str] = ()) -> Model:
    if name not in (models := _models(home)):
        remedy = f"{nearest(name, [*models, *others])} ({home.models})"
        raise MurError("E-RUN-005", f"no model named {quoted(name)}", remedy, home.models.name)
    return models[name]


def _named(name: str, home: Home, capsule_named: ManifestFinder, variables: tuple[str, ...]) -> Model:
    """A key of models.yaml, or else a capsule that drives an agent CLI."""
    capsule = None if name in _models(home) else capsule_named(name)
    if capsule and capsule.inference and capsule.inference.transport != "http":
        return agent_clis.cli_model(capsule.inference, variables + capsule.capabilities.env.allow)
    return _as_cli(_listed(name, home, agent_clis.NAMES), variables)


def _as_cli(model: Model, variables: tuple[str, ...]) -> Model:
    """`provider: claude` or `codex` without an address is that program, at the entry's prices."""
    if model.provider not in AGENT_CLIS or model.base_url:
        return model
    cli = agent_clis.cli_model(Inference(transport="process", command=model.provider), variables)
    return cli.model_copy(update=model.model_dump(exclude_unset=True))


def _declared(manifest: Manifest, inference: Inference, name: str) -> Model:
    driver = inference.driver.artifact
    provider = _DRIVERS.get(driver.rpartition("/")[2]) if driver else inference.provider
    if provider is None:
        remedy = f"set inference.model_ref, or inference.driver.artifact to {' or '.join(_DRIVERS)}"
        if driver:
            raise MurError(
                "E-RUN-006", f"custom driver components such as {quoted(driver)} are not run", remedy
            )
        raise MurError("E-RUN-005", f"no driver is set for model {quoted(name)}", remedy)
    entry = next((entry for entry in manifest.artifacts if entry.name == driver), None)
    gateway = (entry and entry.gateway) or Gateway()
    params = {**(entry.config if entry else {}), **inference.driver.config}
    return Model(
        provider=provider,
        model=name,
        base_url=gateway.endpoint or inference.endpoint,
        secret=_reference(gateway.api_key or inference.api_key),
        params=params,
    )


def _reference(key: SecretStr | None) -> SecretStr | None:
    if key is None:
        return None
    variable = VARIABLE.fullmatch(key.get_secret_value())
    return SecretStr(f"env:{variable[1]}" if variable else f"text:{key.get_secret_value()}")


def _from_environment(manifest: Manifest, home: Home) -> Model:
    for provider, name in _MODEL_FOR_KEY.items():
        if os.environ.get(variable := f"{provider.upper()}_API_KEY"):
            base_url = os.environ.get(f"{provider.upper()}_BASE_URL")
            return Model(
                provider=provider, model=name, base_url=base_url, secret=SecretStr(f"env:{variable}")
            )
    remedy = ".\nOr ".join([*agent_clis.selecting_lines(home), _NO_MODEL.format(home=home)])
    raise MurError("E-RUN-005", f"no model is configured for {quoted(manifest.name)}", remedy)
