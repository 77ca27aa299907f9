"""What every job may read of this machine and of the user's home folder, before any grant."""

import glob
import os
from pathlib import Path

from mur_mcp.sandbox.tool_settings import CARGO, ToolSettings, stamp

_DEVICES = "null zero full random urandom tty shm nvidia* dri kfd dxg accel"
# In the home folder every dot-name is closed, since any may hold a login. These hold toolchains.
_TOOLCHAINS = (
    ".pyenv .rbenv .rvm .nvm .fnm .volta .bun .deno .rustup .asdf .sdkman .jdks .dotnet .ghcup .opam "
    ".cargo/bin .cargo/env .cargo/registry .cargo/git .m2/repository "
    ".conda .pixi .rye .virtualenvs .venv .venvs .nix-profile .linuxbrew .npm-global .tool-versions "
    ".local/bin .local/lib .local/pipx .local/share/uv .local/share/pipx .local/share/mise .local/share/fnm "
    ".local/share/pnpm .local/share/virtualenvs .local/share/hatch .config/mise .config/nvm "
    ".cache/pypoetry/virtualenvs .cache/ms-playwright .cache/puppeteer .cache/Cypress .cache/selenium"
)
_SHARED_DOT_FOLDERS = (".local", ".config", ".cache", ".cargo")
_HOME_CREDENTIALS = (
    ".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .cargo/credentials "
    ".cargo/credentials.toml .gem/credentials .claude .claude.json .codex .gemini snap "
    ".config/opencode .local/share/opencode"
)
# macOS keeps these under names without a dot.
_LIBRARY_CREDENTIALS = "Keychains Cookies Safari Mail Messages App*Support/Google/Chrome App*Support/Firefox"
_SYSTEM_CREDENTIALS = (
    "/etc/shadow* /etc/gshadow* /etc/sudoers* /etc/ssh/ssh_host_*_key /etc/ssl/private /etc/krb5.keytab "
    "/run/secrets /run/credentials"
)
# All that a sealed job has of the system: programs, libraries, and the files that they cannot do without.
_SEALED_SYSTEM = (
    "/usr /bin /sbin /lib* /nix/store /proc /sys/devices/system/cpu /etc/alternatives /etc/ld.so.* "
    "/etc/passwd /etc/group /etc/nsswitch.conf /etc/hosts /etc/resolv.conf /etc/protocols /etc/services "
    "/etc/localtime /etc/os-release /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ssl/cert.pem /etc/pki/ca-trust "
    "/etc/pki/tls/certs /etc/ca-certificates /etc/crypto-policies /etc/fonts /etc/terminfo /etc/mime.types "
    "/etc/java* /etc/maven /etc/python3* /etc/perl"
)
CA_VARIABLES = (
    "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO "
    "PIP_CERT CARGO_HTTP_CAINFO NIX_SSL_CERT_FILE AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH "
    "HTTPLIB2_CA_CERTS"
)


class Defaults:
    """A survey of the machine, in real paths. It holds while the folders in `stamps` keep their entries."""

    def __init__(self) -> None:
        self.home = home = os.path.realpath(Path.home())
        folders = (
            home,
            *(f"{home}/{name}" for name in (*_SHARED_DOT_FOLDERS, ".local/share")),
            "/etc",
            "/dev",
        )
        self.stamps = {folder: stamp(folder) for folder in folders}
        self.settings = ToolSettings(home)
        self.names = glob.glob("*", root_dir=home, include_hidden=True)
        toolchains = [path for path in self._toolchains() if os.path.exists(path)]
        self.readable = _real(toolchains)
        shown = [name for name in self.names if not name.startswith(".")]
        shown += [os.path.relpath(path, home) for path in toolchains if path.startswith(f"{home}/")]
        # What a job sees in the home folder, by the name that the user knows, which may be a link.
        self.home_entries = {name: os.path.realpath(f"{home}/{name}") for name in shown}
        self.devices = _real(_matching(_DEVICES, "/dev"))
        system = _matching(_SEALED_SYSTEM)
        self.sealed_system = _real([*system, *self._installations()])
        self.sealed_links = {path: os.path.realpath(path) for path in system if os.path.islink(path)}
        logins = [f"/run/user/{os.getuid()}", *_matching(_HOME_CREDENTIALS, home)]
        logins += _matching(_LIBRARY_CREDENTIALS, f"{home}/Library")
        self.logins = _real(
            logins + [copy.source for copy in self.settings.copies.values() if copy.lost_secret]
        )
        self.system_secrets = [
            path for path in _real(_matching(_SYSTEM_CREDENTIALS)) if os.access(path, os.R_OK)
        ]

    def _toolchains(self) -> list[str]:
        """The usual ones, whichever dot-folder holds a part of PATH, and certificate authorities."""
        names = _TOOLCHAINS.split()
        for folder in _real(os.get_exec_path()):
            parts = Path(os.path.relpath(folder, self.home)).parts
            if Path(folder).is_relative_to(self.home) and parts and parts[0].startswith("."):
                depth = 3 if parts[:2] == (".local", "share") else 2 if parts[0] in _SHARED_DOT_FOLDERS else 1
                names.append("/".join(parts[:depth]))
        # Cargo reads it from any folder beneath the home folder, and fails if it cannot.
        if (cargo := self.settings.copies.get(CARGO)) and not cargo.lost_secret:
            names.append(cargo.source)
        authorities = [os.getenv(name, "") for name in CA_VARIABLES.split()] + self.settings.certificates()
        files = [path for path in map(os.path.expanduser, authorities) if os.path.isfile(path)]
        return [os.path.join(self.home, name) for name in names] + list(filter(os.path.isabs, files))

    def _installations(self) -> list[str]:
        """Each folder of PATH, with the libraries that lie beside it."""
        folders = _real(list(filter(os.path.isabs, os.get_exec_path())))
        folders = [folder for folder in folders if not Path(self.home).is_relative_to(folder)]
        beside = [
            f"{os.path.dirname(folder)}/{name}"
            for folder in folders
            if folder.endswith("/bin") and os.path.dirname(folder) != self.home and "/.local/" not in folder
            for name in ("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
        ]
        return [*folders, *beside, *filter(None, map(os.getenv, ("JAVA_HOME", "GOROOT")))]


def _real(paths: list[str]) -> list[str]:
    return [os.path.realpath(path) for path in paths if os.path.exists(path)]


def _matching(patterns: str, folder: str = "/") -> list[str]:
    found = (name for pattern in patterns.split() for name in glob.glob(pattern, root_dir=folder))
    return [os.path.join(folder, name) for name in found]
