"""Which models an agent uses."""

import os
import re
from pathlib import Path

from pydantic import SecretStr

from mur_mcp.config import checking
from mur_mcp.config.home import Home
from mur_mcp.config.manifest import Gateway, Inference, Manifest
from mur_mcp.config.models import Model, ModelsFile
from mur_mcp.errors import MurError, nearest, quoted, warning

_DRIVERS = {"murmur-driver-openai": "openai", "murmur-driver-anthropic": "anthropic"}
_MODEL_FOR_KEY = {"anthropic": "claude-sonnet-5-5", "openai": "gpt-5.5"}
_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")

_NO_MODEL = """\
set ANTHROPIC_API_KEY or OPENAI_API_KEY in the server's environment, or add these lines.
To {home.models}:
models:
  local: {{provider: ollama, model: qwen3-coder}}
To {home.config}:
default_model: local"""


def choose(manifest: Manifest, inference: Inference, home: Home, default: str | None) -> tuple[Model, ...]:
    if inference.transport == "process":
        program = inference.command or inference.driver.artifact or "claude"
        provider = "codex" if "codex" in Path(program).name else "claude"
        return (Model(provider=provider, model=inference.model or ""),)
    if inference.model_ref:
        first = _named(inference.model_ref, home)
    elif inference.model:
        first = _declared(manifest, inference, inference.model)
    elif default:
        first = _named(default, home)
    else:
        first = _from_environment(manifest, home)
    chain = (first, *(_named(name, home) for name in inference.fallback_chain))
    sizes = {"max_tokens": inference.max_tokens, "context_window": manifest.context.max_tokens}
    return tuple(model.model_copy(update={key: n for key, n in sizes.items() if n}) for model in chain)


def literal_key_warnings(manifest: Manifest, file: Path) -> tuple[str, ...]:
    holders = [manifest.inference, *(entry.gateway for entry in manifest.artifacts)]
    keys = [holder.api_key.get_secret_value() for holder in holders if holder and holder.api_key]
    if all(_VARIABLE.fullmatch(key) for key in keys):
        return ()
    return (warning("W-SEC-004", "api_key is written in the file", file=file.name),)


def _named(name: str, home: Home) -> Model:
    models = checking.load_optional(ModelsFile, home.models).value.models
    if name not in models:
        remedy = f"{nearest(name, models)} ({home.models})"
        raise MurError("E-RUN-005", f"no model named {quoted(name)}", remedy, home.models.name)
    return models[name]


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
    variable = _VARIABLE.fullmatch(key.get_secret_value())
    return SecretStr(f"env:{variable[1]}" if variable else f"text:{key.get_secret_value()}")


def _from_environment(manifest: Manifest, home: Home) -> Model:
    for provider, name in _MODEL_FOR_KEY.items():
        if os.environ.get(variable := f"{provider.upper()}_API_KEY"):
            base_url = os.environ.get(f"{provider.upper()}_BASE_URL")
            return Model(
                provider=provider, model=name, base_url=base_url, secret=SecretStr(f"env:{variable}")
            )
    raise MurError(
        "E-RUN-005", f"no model is configured for {quoted(manifest.name)}", _NO_MODEL.format(home=home)
    )
