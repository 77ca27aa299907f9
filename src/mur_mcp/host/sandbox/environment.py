"""A job's environment: an allowlist, with its own HOME, that still finds the user's toolchains."""

import os
import re
import subprocess
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from mur_mcp.host.sandbox.spec import SandboxSpec

_PASSED = (
    "PATH SHELL USER LOGNAME LANG LC_ALL LC_CTYPE TZ JAVA_HOME GOROOT PYENV_VERSION RUSTUP_TOOLCHAIN SDKROOT "
    "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE"
)
# These default to a folder in HOME, which a job has its own of.
_TOOLCHAIN_HOMES = {
    "PYENV_ROOT": ".pyenv",
    "PYTHONUSERBASE": ".local",
    "RBENV_ROOT": ".rbenv",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "RUSTUP_HOME": ".rustup",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "SDKMAN_DIR": ".sdkman",
}
_CACHES = {
    "XDG_CACHE_HOME": "xdg",
    "PIP_CACHE_DIR": "pip",
    "npm_config_cache": "npm",
    "CARGO_HOME": "cargo",
    "GOMODCACHE": "go",
    "GRADLE_USER_HOME": "gradle",
}
_UNATTENDED = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "false",
    "GIT_TERMINAL_PROMPT": "0",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}
_SECRET = re.compile(
    r"^AWS_|(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE
)
_MODEL_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")


def inherited_variables() -> dict[str, str]:
    homes = {
        name: os.environ.get(name) or str(Path.home() / folder) for name, folder in _TOOLCHAIN_HOMES.items()
    }
    env = {"PATH": os.defpath, "LANG": "C.UTF-8", "SHELL": "/bin/sh"} | _UNATTENDED
    env |= {name: folder for name, folder in homes.items() if os.path.isdir(folder)}
    return env | {name: os.environ[name] for name in _PASSED.split() if name in os.environ}


def granted_variables(spec: SandboxSpec, names: tuple[str, ...]) -> dict[str, str]:
    """The server's variables that `env.allow` names."""
    withheld = (*spec.withheld, *_MODEL_KEYS)
    return {name: os.environ[name] for name in names if name in os.environ and name not in withheld}


def environment(
    inherited: dict[str, str], spec: SandboxSpec, cwd: Path, tmp: str, cache: Path, git_config: Path
) -> dict[str, str]:
    shell = spec.capabilities.shell
    env = inherited | {name: f"{cache}/{folder}" for name, folder in _CACHES.items()}
    # Java takes neither folder from the environment.
    env["JAVA_TOOL_OPTIONS"] = f'"-Djava.io.tmpdir={tmp}" "-Duser.home={spec.home}"'
    env["GIT_CONFIG_SYSTEM"] = str(git_config)
    baseline = (name for pattern in shell.baseline_env for name in os.environ if fnmatchcase(name, pattern))
    harmless = tuple(name for name in baseline if not _SECRET.search(name))
    env |= granted_variables(spec, harmless + spec.capabilities.env.allow)
    env |= {"HOME": str(spec.home), "PWD": str(cwd), "TMPDIR": tmp, **spec.env}
    for pattern in shell.strip_env:
        env = {name: value for name, value in env.items() if not fnmatchcase(name, pattern)}
    return env


def make_cache(folder: Path) -> None:
    """Only a new one is furnished: jobs can write in it, so what is there cannot be trusted."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        mirrors = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo", "config.toml")
        if mirrors.exists():
            (folder / "cargo").mkdir()
            (folder / "cargo/config.toml").symlink_to(mirrors)


def write_git_identity(file: Path) -> None:
    """The user's name and address without the rest of their config, which can hold tokens and helpers."""
    lines = ["[include]", "path = /etc/gitconfig"]
    with suppress(OSError, subprocess.TimeoutExpired):
        wanted = r"^(user\.(name|email)|init\.defaultbranch)$"
        asked = ["git", "config", "--global", "--includes", "--get-regexp", wanted]
        found = subprocess.run(
            asked, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=5
        ).stdout
        for section, key, value in re.findall(r"(?m)^(\w+)\.(\w+) (.*)$", os.fsdecode(found)):
            escaped = value.replace("\\", "\\\\").replace('"', '\\"')
            lines += [f"[{section}]", f'{key} = "{escaped}"']
    content = os.fsencode("\n".join([*lines, ""]))
    # Rewritten in place, and only on a change: running jobs are granted this very inode.
    if not file.exists() or file.read_bytes() != content:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
