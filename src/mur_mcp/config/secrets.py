"""Secrets: the entries of `capabilities.secrets`, and finding the value that a reference names.

A value is read when it is needed, and kept nowhere but in this process.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

import anyio
from pydantic import AfterValidator, model_validator

from mur_mcp.config import hosts
from mur_mcp.config.yaml_file import Bounds
from mur_mcp.errors import MurError, quoted

_COMMAND_SECS = 20
_FORMS = "env:NAME, file:PATH, cmd:COMMAND or keychain:SERVICE"


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be the name of a variable, such as ACME_KEY")
    return name


def _service_url(url: str) -> str:
    parts = urlsplit(url)
    plain = not ("@" in parts.netloc or parts.query or parts.fragment) and re.fullmatch("[!-~]*", parts.path)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not plain:
        raise ValueError("must be an https URL with no login or query, such as https://api.acme.example")
    host = hosts.canonical(parts.hostname)
    if parts.scheme == "http" and host != "localhost" and not hosts.is_this_machine(host):
        raise ValueError("must be https: over http, the secret would cross the network in clear")
    return url


def _reference(reference: str) -> str:
    if not re.fullmatch("(env|file|cmd|keychain):.+", reference, re.DOTALL):
        raise ValueError(f"must say where the secret is kept: {_FORMS}")
    return reference


class Secret(Bounds):
    """One entry of `capabilities.secrets`: a value that a job can send to one service, and cannot read."""

    # The job's variable that holds the stand-in.
    env: Annotated[str, AfterValidator(_variable)]
    url: Annotated[str, AfterValidator(_service_url)]
    # The job's variable that holds the gateway's address, in place of `url`.
    url_env: Annotated[str, AfterValidator(_variable)]
    # Absent: the server's own variable named by `env`.
    secret: Annotated[str, AfterValidator(_reference)] | None = None

    @model_validator(mode="after")
    def _two_variables(self) -> Self:
        if self.env == self.url_env:
            raise ValueError("env and url_env must name two variables")
        return self

    @property
    def reference(self) -> str:
        return self.secret or f"env:{self.env}"

    async def read(self) -> str:
        return await read_secret(self.reference, f"the secret {self.env}")


def _one_meaning_each(secrets: tuple[Secret, ...]) -> tuple[Secret, ...]:
    """Two entries may share an address, as a key and its id do."""
    names = [secret.env for secret in secrets]
    names += [name for name, _ in {(secret.url_env, secret.url) for secret in secrets}]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"{twice} is given two values")
    return secrets


SecretList = Annotated[tuple[Secret, ...], AfterValidator(_one_meaning_each)]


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
                argv = ["/bin/sh", "-c", where] if kind == "cmd" else _keychain_command(where)
                with anyio.fail_after(_COMMAND_SECS):
                    done = await anyio.run_process(
                        argv, stdin=subprocess.DEVNULL, cwd="/", start_new_session=True
                    )
                secret = done.stdout.decode()
            case _:
                raise missing("its `secret` is not a reference", f"write {_FORMS}")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        # Not the error's own text, which could hold the command or what it printed.
        why = error.strerror if isinstance(error, OSError) else None
        raise missing(f"its {kind}: secret could not be read ({why or type(error).__name__})") from None
    if not re.fullmatch("[ -~]+", secret.strip()):
        raise missing(f"its {kind}: secret is empty, or not one line of ASCII")
    return secret.strip()


def _keychain_command(where: str) -> list[str]:
    service, _, account = where.partition("/")
    if sys.platform == "darwin":
        return ["security", "find-generic-password", "-w", "-s", service, *["-a", account] * bool(account)]
    return ["secret-tool", "lookup", "service", service, *["username", account] * bool(account)]
