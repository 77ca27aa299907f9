"""A job's variables: the user's own, each passed whole or withheld whole, and the few that we must set."""

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path

from mur_mcp.process import kernel
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.policy import Policy, SandboxSpec
from mur_mcp.sandbox.secret_shapes import SECRET_NAME, holds_secret
from mur_mcp.sandbox.tool_settings import JAVA_STAND_IN, NPM_GLOBALS, TOOLCHAIN_HOMES

# A job has its own of these, whatever the server has.
_REPLACED = re.compile(r"HOME|(OLD)?PWD|TMPDIR|TE?MP|SHLVL|_|EDITOR|VISUAL|COLUMNS|LINES|PS\d")
_NOT_THE_JOBS = re.compile(
    # The desktop session, and the programs that started the server.
    r"(XDG|SSH|GPG|DBUS|WAYLAND|LISTEN|SUDO|TMUX|GNOME|SYSTEMD|WSL)_\w+|DISPLAY|XAUTHORITY|TMUX|STY|"
    r"GNUPGHOME|NOTIFY_SOCKET|JOURNAL_STREAM|INVOCATION_ID|SESSION_MANAGER|\w+_SESSION_ID|\w*ASKPASS|"
    r"(MUR|MCP|VSCODE|ELECTRON|CURSOR|CODEX|GEMINI|OPENCODE|ANTHROPIC|OPENAI)_\w+|CLAUDE\w*|"
    r"npm_(package|lifecycle)_\w+|GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|EDITOR|CONFIG\w*)|"
    # Code that a shell or the loader would run first.
    r"(BASH_)?ENV|BASH_FUNC_.*|(SHELL|BASH)OPTS|PROMPT_COMMAND|ZDOTDIR|HISTFILE|LD_PRELOAD|"
    # Folders that tools write in, and settings files that we copy.
    r"CARGO_(HOME|TARGET_DIR)|GO(PATH|BIN|ENV)|GRADLE_USER_HOME|(PIP|UV|MISE_GLOBAL)_CONFIG_FILE|"
    r"CONDARC|"
    r"(?i:npm_config_(\w*prefix|userconfig|globalconfig))"
)
_MODEL_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
_PROXY_VARIABLES = re.compile(r"(?i)(?!go)(\w+_)?(no)?proxy")
# Variables that tools read unasked, with the programs that do.
_READERS = {
    r"(PIP|UV)_\w+": r"pip3?|uv|tox|nox",
    r"(NPM|YARN|COREPACK|NODE)_\w+": r"npm|npx|yarn|pnpm",
    r"GO[A-Z]+|CGO_\w+": r"go",
    r"CARGO_\w+|RUST\w*FLAGS": r"cargo",
    r"(MAVEN|GRADLE|JAVA)_\w+": r"mvnw?|gradlew?|java",
    r"CONDA_\w+": r"conda|mamba",
    r"(C|CXX|CPP|LD)FLAGS|CMAKE_\w+": r"c?make|configure|meson|pip3?|cargo",
    r"(HTTPS?|ALL)_PROXY": r"curl|wget|git|pip3?|uv|npm|npx|yarn|pnpm|cargo|go",
    r"PG\w+": r"psql|pg_\w+",
    r"(GH|GITHUB)_TOKEN": r"gh",
    r"AWS_\w+": r"aws",
}
# Where `pip install --user`, `npm -g`, `cargo install` and `go install` put programs.
_INSTALLED = (".local/bin", ".cargo/bin", "go/bin")


@lru_cache(maxsize=4096)
def withholds(name: str, value: str) -> bool:
    """Whether it takes a grant for a job to have this variable."""
    if name == "PATH" or _REPLACED.fullmatch(name):
        return False
    is_cache = "cache" in name.lower() and value.startswith(("/", "~"))
    return bool(is_cache or _NOT_THE_JOBS.fullmatch(name) or SECRET_NAME.search(name) or holds_secret(value))


def steers(name: str, command: str) -> bool:
    """Whether the command seems to run a tool that reads this variable, though it does not name it."""
    tools = (tool for names, tool in _READERS.items() if re.fullmatch(names, name.upper()))
    return not _NOT_THE_JOBS.fullmatch(name) and any(re.search(rf"\b({tool})\b", command) for tool in tools)


class Environments:
    """Makes each job's variables from the server's own, or from those that its spec brings."""

    def __init__(self) -> None:
        self._own = _passed(os.environ)

    def withheld(self, spec: SandboxSpec) -> tuple[str, ...]:
        """The variables that a grant would add."""
        kept = {*_granted(spec), *spec.withheld, *_MODEL_KEYS, *spec.env}
        return tuple(
            name for name, value in _source(spec).items() if name not in kept and withholds(name, value)
        )

    def variables(self, policy: Policy, confinement: Confinement, proxy_port: int | None) -> dict[str, str]:
        spec, home, tmp = policy.spec, confinement.home, confinement.tmp
        env = dict(self._own) if spec.environ is None else _passed(spec.environ)
        if keys := [key for name in (*spec.withheld, *_MODEL_KEYS) if (key := os.environ.get(name))]:
            env = {name: value for name, value in env.items() if value not in keys}
        env |= granted_variables(spec, _granted(spec))
        java: dict[str, str] = {}
        if proxy_port or not spec.capabilities.network.open:
            env = {name: value for name, value in env.items() if not _PROXY_VARIABLES.fullmatch(name)}
        if proxy_port:
            from mur_mcp.sandbox.network.variables import java_properties, proxy_variables

            env |= proxy_variables(proxy_port, policy.network.allow)
            java |= java_properties(proxy_port, policy.network.allow)
            # Seatbelt does not know the proxy's address in its IPv6 form.
            java |= {} if kernel.LINUX else {"java.net.preferIPv4Stack": "true"}
        # Java takes its home from the account, and always uses /tmp.
        if home != _accounts_home():
            java |= {"user.home": home, "java.io.tmpdir": tmp}
        env["PATH"] = _with_installed(env["PATH"], home, policy.home)
        if java and f"{JAVA_STAND_IN}/java" in policy.defaults.settings.copies:
            env |= _java_variables(env, java, f"{policy.home}/.m2/repository")
            if spec.capabilities.filesystem.workdir_exec:
                env["PATH"] = f"{home}/{JAVA_STAND_IN}:{env['PATH']}"
        env |= {"npm_config_globalconfig": f"{home}/{NPM_GLOBALS}", "MUR_PATH": env["PATH"]}
        env |= {"HOME": home, "PWD": str(policy.cwd), "TMPDIR": tmp, "TMUX_TMPDIR": tmp, **spec.env}
        for pattern in spec.capabilities.shell.strip_env:
            env = {name: value for name, value in env.items() if not fnmatchcase(name, pattern)}
        return env


def granted_variables(spec: SandboxSpec, names: tuple[str, ...]) -> dict[str, str]:
    """Those of these names that the server has, but never a model's key."""
    source, never = _source(spec), (*spec.withheld, *_MODEL_KEYS)
    return {name: source[name] for name in names if name in source and name not in never}


def _source(spec: SandboxSpec) -> Mapping[str, str]:
    return os.environ if spec.environ is None else spec.environ


def _granted(spec: SandboxSpec) -> tuple[str, ...]:
    patterns = spec.capabilities.shell.baseline_env
    baseline = (name for pattern in patterns for name in _source(spec) if fnmatchcase(name, pattern))
    harmless = (name for name in baseline if not SECRET_NAME.search(name))
    return (*harmless, *spec.capabilities.env.allow, *spec.grants.env)


def _passed(source: Mapping[str, str]) -> dict[str, str]:
    # These default to a folder in $HOME, and a job has a home of its own.
    homes = {name: f"{Path.home()}/{path}" for name, path in TOOLCHAIN_HOMES.items()}
    env = {name: folder for name, folder in homes.items() if os.path.isdir(folder)}
    env |= {"PATH": os.defpath, "SHELL": "/bin/sh", **_system_locale()}
    # Output comes as it is written, as at a terminal.
    env["PYTHONUNBUFFERED"] = "1"
    env |= {
        name: value
        for name, value in source.items()
        if not (_REPLACED.fullmatch(name) or withholds(name, value))
    }
    # Nobody is there to close an editor, and our mounts draw boundaries that the host's repository lacks.
    env |= {"EDITOR": "false", "VISUAL": "false", "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
    if "PYENV_ROOT" in env:
        # pyenv rewrites its shims after each `pip install`, and fails the install if it cannot.
        env["BASH_FUNC_pyenv-rehash%%"] = "() { :; }"
    if os.getuid() == 0:
        # Root's tar gives files to their first owners, which a job has no capability for.
        env.setdefault("TAR_OPTIONS", "--no-same-owner")
    return env


def _system_locale() -> dict[str, str]:
    """What a terminal here would have. MCP clients start a server without it."""
    for file in ("/etc/default/locale", "/etc/locale.conf"):
        with suppress(OSError):
            if found := re.search(r'(?m)^LANG="?([\w.@-]+)', Path(file).read_text(errors="replace")):
                return {"LANG": found[1]}
    return {} if kernel.LINUX else {"LANG": "en_US.UTF-8"}


@cache
def _accounts_home() -> str | None:
    with suppress(KeyError):
        return os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir)
    return None


@lru_cache
def _with_installed(path: str, home: str, users_home: str) -> str:
    """The job's own installs come before the user's of the same kind, or else before the system's."""
    folders = path.split(os.pathsep)
    for name in _INSTALLED:
        rivals = (f"{users_home}/{name}", "/usr/local/bin", "/usr/bin")
        at = next((folders.index(rival) for rival in rivals if rival in folders), len(folders))
        folders.insert(at, f"{home}/{name}")
    return os.pathsep.join(dict.fromkeys(folders))


def _java_variables(env: Mapping[str, str], properties: dict[str, str], downloads: str) -> dict[str, str]:
    """Not JAVA_TOOL_OPTIONS, which makes every JVM print a line. The user's options come last, and win."""
    options = " ".join(f"-D{name}={value}" for name, value in properties.items())
    tail = f" -Dmaven.repo.local.tail={downloads}" * os.path.isdir(downloads)
    ours = {"MUR_JAVA_OPTIONS": options, "MAVEN_OPTS": options + tail, "GRADLE_OPTS": options}
    return {name: f"{value} {env.get(name, '')}".strip() for name, value in ours.items()}
