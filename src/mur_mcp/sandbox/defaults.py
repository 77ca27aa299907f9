"""What every job may read of this machine and of the user's home folder, before any grant."""

import glob
import os
import time
from contextlib import suppress
from pathlib import Path

from mur_mcp.sandbox.access import LIST, NONE, READ, WRITE, Rules, inside, real
from mur_mcp.sandbox.tool_settings import CARGO, ToolSettings, stamp

_FRESH_SECS, _RECHECK_SECS = 10, 0.25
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
_LIBRARY_CREDENTIALS = (
    "Keychains",
    "Cookies",
    "Safari",
    "Mail",
    "Messages",
    "Application Support/Google/Chrome",
    "Application Support/Firefox",
)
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
    "PIP_CERT "
    "CARGO_HTTP_CAINFO NIX_SSL_CERT_FILE AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH HTTPLIB2_CA_CERTS"
)


class Defaults:
    """A survey of the machine at one moment."""

    def __init__(self, earlier: "Defaults | None" = None) -> None:
        self.home = home = os.path.realpath(Path.home())
        self._made = time.monotonic()
        self._checked: tuple[object, float] = None, 0
        self._stamps = {folder: stamp(folder) for folder in (home, f"{home}/.local", f"{home}/.cache")}
        unchanged = earlier and earlier.home == home and earlier.settings.is_current()
        self.settings: ToolSettings = earlier.settings if earlier and unchanged else ToolSettings(home)
        self.names: list[str] = []
        with suppress(OSError):
            self.names = os.listdir(home)
        self.toolchains = [path for path in dict.fromkeys(self._toolchains()) if os.path.exists(path)]
        self._granted = dict.fromkeys(real(self.toolchains), READ) | {"/dev": LIST}
        self._granted |= dict.fromkeys(real(_matching(_DEVICES, "/dev/")), WRITE)
        self._closed = self._credentials()

    def is_current(self, run: object) -> bool:
        """The home folder is looked at for every job; the rest for each run, and a few times a second."""
        now = time.monotonic()
        if now - self._made > _FRESH_SECS or stamp(self.home) != self._stamps[self.home]:
            return False
        if run is not None and run == self._checked[0] and now - self._checked[1] < _RECHECK_SECS:
            return True
        self._checked = run, now
        return all(stamp(path) == then for path, then in self._stamps.items()) and self.settings.is_current()

    def rules(self, *, sealed: bool) -> Rules:
        if sealed:
            base = {"/": NONE} | dict.fromkeys(
                real([*_matching(_SEALED_SYSTEM), *self._installations()]), READ
            )
        else:
            dotted = (os.path.join(self.home, name) for name in self.names if name.startswith("."))
            base = {"/": READ} | dict.fromkeys(dotted, NONE)
        return base | self._granted | self._closed

    def _toolchains(self) -> list[str]:
        """The usual ones, whichever dot-folder holds a part of PATH, and certificate authorities."""
        names = _TOOLCHAINS.split()
        for folder in real(os.get_exec_path()):
            parts = Path(os.path.relpath(folder, self.home)).parts
            if inside(folder, self.home) and parts and parts[0].startswith("."):
                depth = 3 if parts[:2] == (".local", "share") else 2 if parts[0] in _SHARED_DOT_FOLDERS else 1
                names.append("/".join(parts[:depth]))
        # Cargo reads it from any folder beneath the home folder, and fails if it cannot.
        if (cargo := self.settings.copies.get(CARGO)) and not cargo.lost_secret:
            names.append(cargo.source)
        authorities = [
            os.environ.get(name, "") for name in CA_VARIABLES.split()
        ] + self.settings.certificates()
        files = [path for path in map(os.path.expanduser, authorities) if os.path.isfile(path)]
        return [os.path.join(self.home, name) for name in names] + list(filter(os.path.isabs, files))

    def _installations(self) -> list[str]:
        """Each folder of PATH, with the libraries that lie beside it."""
        folders = [
            folder
            for folder in real(filter(os.path.isabs, os.get_exec_path()))
            if not inside(self.home, folder)
        ]
        beside = [
            f"{os.path.dirname(folder)}/{name}"
            for folder in folders
            if folder.endswith("/bin") and os.path.dirname(folder) != self.home and "/.local/" not in folder
            for name in ("lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
        ]
        return list(
            filter(
                os.path.exists,
                [*folders, *beside, os.environ.get("JAVA_HOME", ""), os.environ.get("GOROOT", "")],
            )
        )

    def _credentials(self) -> Rules:
        private = [f"/run/user/{os.getuid()}", *(f"{self.home}/{name}" for name in _HOME_CREDENTIALS.split())]
        private += [f"{self.home}/Library/{name}" for name in _LIBRARY_CREDENTIALS]
        private += [copy.source for copy in self.settings.copies.values() if copy.lost_secret]
        system = (path for path in real(_matching(_SYSTEM_CREDENTIALS)) if os.access(path, os.R_OK))
        return dict.fromkeys(filter(os.path.exists, real(private)), NONE) | dict.fromkeys(system, LIST)


def sealed_links() -> dict[str, str]:
    """The system's paths that are links, such as /bin, with where they lead."""
    return {path: os.path.realpath(path) for path in _matching(_SEALED_SYSTEM) if os.path.islink(path)}


def _matching(patterns: str, prefix: str = "") -> list[str]:
    return [path for pattern in patterns.split() for path in glob.glob(prefix + pattern)]
