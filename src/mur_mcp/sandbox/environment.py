"""A job's variables: an allowlist, which brings the user's toolchains, mirrors and proxies along."""

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from mur_mcp.files import replacing, write_whole
from mur_mcp.sandbox.backend import Confinement
from mur_mcp.sandbox.defaults import CA_VARIABLES
from mur_mcp.sandbox.network.variables import java_properties, proxy_variables
from mur_mcp.sandbox.policy import Policy, SandboxSpec
from mur_mcp.sandbox.secret_shapes import holds_secret
from mur_mcp.sandbox.tool_settings import CARGO, SECRET_NAME, without_logins

_PASSED = re.compile(
    "|".join(
        (
            r"PATH SHELL USER LOGNAME LANG LANGUAGE LC_\w+ TZ (?i:(https?|all|ftp|no)_proxy) "
            # Toolchains, and what compilers and loaders search.
            r"JAVA_HOME GOROOT PYENV_VERSION "
            r"RUSTUP_(TOOLCHAIN|DIST_SERVER|UPDATE_ROOT) SDKROOT DEVELOPER_DIR "
            r"CC CXX FC AR LD (C|CXX|CPP|F|LD|RUST|RUSTDOC)FLAGS C(_INCLUDE_|PLUS_INCLUDE_)?PATH "
            r"(DYLD_|LD_)?LIBRARY_PATH PKG_CONFIG_\w+ CMAKE_\w+ MACOSX_DEPLOYMENT_TARGET CGO_\w+ "
            r"(CUDA|ROCM|HIP)_(HOME|PATH) (CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES CUDA_DEVICE_ORDER "
            # Package managers, less what names a folder to write in or a file that we copy.
            r"PIP_(\w*INDEX\w*|FIND_LINKS|TRUSTED_HOST|PROXY|\w*TIMEOUT|RETRIES|CONSTRAINT|DISABLE_\w+) "
            r"UV_(\w*INDEX\w*|FIND_LINKS|INSECURE_HOST|NATIVE_TLS|HTTP_TIMEOUT|\w+_MIRROR) "
            r"(?i:npm_config_(\w*registry|\w*proxy|cafile|strict_ssl)) (YARN|COREPACK)_\w*REGISTRY\w* "
            r"GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE|FLAGS|TOOLCHAIN) "
            r"CARGO_(REGISTRIES|REGISTRY|HTTP|NET)_\w+ MAVEN_(OPTS|ARGS) CONDA_CHANNEL\w+ HF_ENDPOINT "
            r"PLAYWRIGHT_DOWNLOAD_HOST PUPPETEER_EXECUTABLE_PATH CHROME_BIN " + CA_VARIABLES
        ).split()
    )
)
# These default to a folder in $HOME or in its cache, and a job has its own of each.
_TOOLCHAIN_HOMES = {
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "RUSTUP_HOME": ".rustup",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "SDKMAN_DIR": ".sdkman",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "PUPPETEER_CACHE_DIR": ".cache/puppeteer",
    "CYPRESS_CACHE_FOLDER": ".cache/Cypress",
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
    # A sandbox's mounts draw boundaries within a repository that the host does not have.
    "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
    "PIP_NO_INPUT": "1",
    "PYTHONUNBUFFERED": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}
_MODEL_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY")
_PROXY_VARIABLES = re.compile(r"(?i)(?!go)(\w+_)?(no)?proxy")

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
    r"CARGO_(HOME|TARGET_DIR)|GO(PATH|BIN|ENV)|GRADLE_USER_HOME|(PIP|UV)_CONFIG_FILE|"
    r"(?i:npm_config_(\w*prefix|userconfig|globalconfig))"
)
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
    """Makes each job's variables and package cache from the server's own set-up, less its secrets."""

    def __init__(self) -> None:
        homes = {
            name: os.environ.get(name) or f"{Path.home()}/{path}" for name, path in _TOOLCHAIN_HOMES.items()
        }
        homes["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE", "")
        found = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
        passed = {name: _clean(value) for name, value in found.items() if not SECRET_NAME.search(name)}
        # Those that lost a login, or were dropped for being one.
        self.redacted = tuple(name for name, value in found.items() if passed.get(name) != value)
        self._values = {"PATH": os.defpath, "LANG": "C.UTF-8", "SHELL": "/bin/sh"} | _UNATTENDED | passed
        self._values |= {name: folder for name, folder in homes.items() if os.path.isdir(folder)}
        self._maven = f"{Path.home()}/.m2/repository"
        self._cargo_settings: dict[Path, tuple[str | None, str | None]] = {}
        if "PYENV_ROOT" in self._values:
            # pyenv rewrites its shims after each `pip install`, and fails the install if it cannot.
            self._values["BASH_FUNC_pyenv-rehash%%"] = "() { :; }"
        if os.getuid() == 0:
            # Root's tar gives files to their first owners, which a job has no capability for.
            self._values["TAR_OPTIONS"] = "--no-same-owner"

    def prepare_cache(self, policy: Policy) -> None:
        settings = policy.home_files.get(CARGO), policy.home_entries.get(CARGO)
        if self._cargo_settings.get(policy.cache) != settings:
            self._cargo_settings[policy.cache] = settings
            _place_cargo_settings(policy.cache, *settings)

    def variables(self, policy: Policy, confinement: Confinement, proxy_port: int | None) -> dict[str, str]:
        spec, cwd, cache, home, tmp = policy.spec, policy.cwd, policy.cache, confinement.home, confinement.tmp
        shell = spec.capabilities.shell
        env = self._values | {name: f"{cache}/{folder}" for name, folder in _CACHES.items()}
        # Java takes none of these from the environment.
        java = {"java.io.tmpdir": tmp, "user.home": home}
        java |= {"maven.repo.local": f"{cache}/maven", "maven.repo.local.tail": self._maven}
        java |= java_properties(proxy_port, policy.network.allow) if proxy_port else {}
        env["JAVA_TOOL_OPTIONS"] = " ".join(f'"-D{name}={value}"' for name, value in java.items())
        baseline = (
            name for pattern in shell.baseline_env for name in os.environ if fnmatchcase(name, pattern)
        )
        harmless = tuple(name for name in baseline if not SECRET_NAME.search(name))
        env |= granted_variables(spec, harmless + spec.capabilities.env.allow)
        if proxy_port or not spec.capabilities.network.open:
            env = {name: value for name, value in env.items() if not _PROXY_VARIABLES.fullmatch(name)}
            env |= proxy_variables(proxy_port, policy.network.allow) if proxy_port else {}
        env |= {"HOME": home, "PWD": str(cwd), "TMPDIR": tmp, "TMUX_TMPDIR": tmp, **spec.env}
        for pattern in shell.strip_env:
            env = {name: value for name, value in env.items() if not fnmatchcase(name, pattern)}
        return env


def _clean(value: str) -> str:
    """Also drops an option such as -Dhttps.proxyPassword=…"""
    return re.sub(
        r"-D([^\s=]+)=\S*",
        lambda option: "" if SECRET_NAME.search(option[1]) else option[0],
        without_logins(value),
    )


def granted_variables(spec: SandboxSpec, names: tuple[str, ...]) -> dict[str, str]:
    """The server's variables that `env.allow` names."""
    withheld = (*spec.withheld, *_MODEL_KEYS)
    return {name: os.environ[name] for name in names if name in os.environ and name not in withheld}


def _place_cargo_settings(cache: Path, text: str | None, original: str | None) -> None:
    """Cargo reads them in its cache. Jobs write there too, so no link is followed."""
    with suppress(OSError):
        if text or original:
            (cache / "cargo").mkdir(exist_ok=True)
        folder = os.open(cache / "cargo", os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if original:
                with replacing("config.toml", dir_fd=folder) as draft:
                    os.symlink(original, draft, dir_fd=folder)
            else:
                write_whole("config.toml", os.fsencode(text or ""), dir_fd=folder)
        finally:
            os.close(folder)
