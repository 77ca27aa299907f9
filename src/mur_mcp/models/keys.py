"""Finding a model's key, or another secret. It is read when needed, and kept nowhere but in this process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anyio

from mur_mcp.config.models import AGENT_CLIS, Model
from mur_mcp.errors import MurError, quoted
from mur_mcp.models.providers import usual_key_variable

_COMMAND_SECS = 20


def _reference(model: Model) -> tuple[str, str]:
    if model.secret:
        kind, _, where = model.secret.get_secret_value().partition(":")
        return kind, where
    variable = usual_key_variable(model)
    return ("env", variable) if variable else ("none", "")


def key_variables(model: Model) -> set[str]:
    kind, where = _reference(model)
    return {where} if kind == "env" and model.provider not in AGENT_CLIS else set()


def key_files(model: Model) -> list[Path]:
    kind, where = _reference(model)
    return [Path(where).expanduser().absolute()] if kind == "file" else []


def _command(kind: str, where: str) -> list[str]:
    service, _, account = where.partition("/")
    if kind == "cmd":
        return ["/bin/sh", "-c", where]
    if sys.platform == "darwin":
        return ["security", "find-generic-password", "-w", "-s", service, *["-a", account] * bool(account)]
    return ["secret-tool", "lookup", "service", service, *["username", account] * bool(account)]


async def read_secret(reference: str, what: str) -> str:
    """The value of `env:NAME`, `file:PATH` and the like. `what` names it in an error."""

    def missing(why: str, remedy: str | None = None) -> MurError:
        return MurError("E-LLM-001", f"{what} is unavailable: {why}", remedy)

    kind, _, where = reference.partition(":")
    try:
        match kind:
            case "env" if not os.environ.get(where):
                remedy = "export it for the server, or keep it in a file and write file:PATH in its place"
                raise missing(f"{quoted(where)} is not set", remedy)
            case "env" | "text":
                secret = os.environ[where] if kind == "env" else where
            case "file":
                secret = Path(where).expanduser().read_text("utf-8-sig")
            case "cmd" | "keychain":
                with anyio.fail_after(_COMMAND_SECS):
                    argv, quiet = _command(kind, where), subprocess.DEVNULL
                    done = await anyio.run_process(argv, stdin=quiet, cwd="/", start_new_session=True)
                secret = done.stdout.decode()
            case _:
                remedy = "write env:NAME, file:PATH, cmd:COMMAND or keychain:NAME"
                raise missing("its `secret` is not a reference", remedy)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        # Not the error's own text, which could hold the command or what it printed.
        why = error.strerror if isinstance(error, OSError) else None
        raise missing(f"its {kind}: secret could not be read ({why or type(error).__name__})") from None
    if not re.fullmatch("[ -~]+", secret.strip()):
        raise missing(f"its {kind}: secret is empty, or not one line of ASCII")
    return secret.strip()


async def check_key(model: Model) -> str | None:
    """Returns the key, or None for a model that needs none."""
    kind, where = _reference(model)
    what = f"the key for {quoted(model.model)}"
    return None if kind == "none" else await read_secret(f"{kind}:{where}", what)
