"""What every job may read of this machine before any grant: the system and the user's toolchains."""

import glob
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mur_mcp.config.cwd import why_forbidden
from mur_mcp.files import real
from mur_mcp.sandbox.tool_settings import CARGO, ToolSettings, stamp

_DEVICES = "null zero full random urandom tty shm nvidia* dri kfd dxg accel"
# All that a sealed job has of the system: programs, libraries, and the files that they cannot do without.
_PROGRAMS = (
    "/usr /bin /sbin /lib* /nix/store /proc /sys/devices/system/cpu /etc/alternatives /etc/ld.so.* "
    "/etc/passwd /etc/group /etc/nsswitch.conf /etc/hosts /etc/resolv.conf /etc/protocols /etc/services "
    "/etc/localtime /etc/os-release /etc/ssl/certs /etc/ssl/openssl.cnf /etc/ssl/cert.pem /etc/pki/ca-trust "
    "/etc/pki/tls/certs /etc/ca-certificates /etc/crypto-policies /etc/fonts /etc/terminfo /etc/mime.types "
    "/etc/java* /etc/maven /etc/python3* /etc/perl /run/current-system"
)
# What other jobs have too. Of /run, where services listen and disks are mounted, it is only a few parts.
_SYSTEM = (
    "/etc /opt /snap /nix /gnu /sys /tmp /var/tmp /var/lib /var/cache /var/log /var/opt /var/db /var/empty "
    "/var/select /run/udev /run/wrappers /run/nvidia* /run/opengl-driver* /.dockerenv /Applications /Library "
    "/System/Library /System/Applications /System/Cryptexes /System/iOSSupport /System/Volumes/Preboot"
)
_SYSTEM_SECRETS = (
    "/etc/shadow* /etc/gshadow* /etc/sudoers* /etc/ssh/ssh_host_*_key /etc/ssl/private /etc/krb5.keytab "
    "/var/lib/docker /var/lib/containerd /run/secrets /run/credentials"
)
# These folders hold a version manager or a toolchain and nothing else, in whichever folder they lie.
_MANAGERS = (
    ".pyenv .rbenv .rvm .nvm .fnm .volta .rustup .asdf .sdkman .jdks .dotnet .ghcup .opam .rye .linuxbrew "
    ".nix-profile .virtualenvs .venvs miniconda3 anaconda3 miniforge3 mambaforge"
)
_MANAGER_VARIABLES = (
    "JAVA_HOME GOROOT PYENV_ROOT RBENV_ROOT NVM_DIR VOLTA_HOME RUSTUP_HOME ASDF_DIR ASDF_DATA_DIR SDKMAN_DIR "
    "MISE_DATA_DIR CONDA_PREFIX PLAYWRIGHT_BROWSERS_PATH PUPPETEER_CACHE_DIR CYPRESS_CACHE_FOLDER"
)
# A job's own installs go into these folders of the home, beside what the user has there.
_INSTALLS = (
    ".local/bin .local/lib .local/share/uv/python .local/share/uv/tools .local/share/pipx .local/share/pnpm "
    ".cargo/bin .cargo/registry .cargo/git .m2/repository go/bin go/pkg .bun/bin .bun/install .deno/bin "
    ".conda/envs .cache/pypoetry/virtualenvs"
)
INSTALLS = _INSTALLS.split()
_IN_HOME = (
    ".tool-versions .python-version .nvmrc .venv .cargo/env .npm-global .pixi/bin .pixi/envs .local/pipx "
    ".local/share/mise .local/share/fnm .local/share/virtualenvs .local/share/hatch "
    ".local/state/mise/trusted-configs "
    ".config/nvm .cache/ms-playwright .cache/puppeteer .cache/Cypress .cache/selenium Library/Python "
    "Library/Java Library/Caches/ms-playwright Library/Android/sdk Android/Sdk"
)
# What the programs in a `bin` need of the folder above it. Logins lie there too, so it is not all opened.
_BESIDE_PROGRAMS = (
    "lib lib64 libexec include share pyvenv.cfg conda-meta condabin envs pkgs ssl etc/conda etc/profile.d "
    "etc/gitconfig etc/gitattributes etc/fonts etc/ca-certificates conf jmods release"
)
# Closed even where a toolchain or a grant holds them, unless a grant names them.
_LOGINS = (
    ".ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .git-credentials .cargo/credentials* "
    ".gem/credentials .claude .claude.json .codex .gemini .config/opencode .local/share/opencode snap "
    ".dotnet/corefx .nvm/versions/node/*/etc/npmrc *conda3/.condarc *forge*/.condarc Library/Keychains "
    "Library/Cookies Library/Safari Library/Mail Library/Messages Library/Application?Support"
)
CA_VARIABLES = (
    "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO "
    "PIP_CERT CARGO_HTTP_CAINFO NIX_SSL_CERT_FILE AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH "
    "HTTPLIB2_CA_CERTS"
)
_MOST_LINKS = 40


class Defaults:
    """A survey of the machine. It holds while its `stamps`, `inodes` and `settings` are unchanged.

    Each list has real paths, and the symbolic links that lead to them. It is made from the server's
    variables and from places that no job can write, so nothing that a job plants can widen it.
    """

    def __init__(self, environ: Mapping[str, str], settings: ToolSettings | None = None) -> None:
        self.home = home = os.path.realpath(Path.home())
        self.stamps = {folder: stamp(folder) for folder in (home, "/etc", "/dev")}
        self.settings = settings or ToolSettings(home)
        self.settings_sources = {
            name: os.path.realpath(copy.source) for name, copy in self.settings.copies.items()
        }
        self.names = glob.glob("*", root_dir=home, include_hidden=True)
        entries = (*(f"{home}/{name}" for name in self.names), *_matching(".config/*", home))
        self.home_links = {path: os.path.realpath(path) for path in entries if os.path.islink(path)}
        wanted = list(dict.fromkeys(filter(os.path.isabs, self._toolchains(environ))))
        watched = filter(
            os.path.isdir, {os.path.dirname(path) for path in wanted if path.startswith(f"{home}/")}
        )
        self.stamps |= {folder: stamp(folder) for folder in (*watched, *_matching(".local/s*", home))}
        self._programs = self._resolved(_matching(_PROGRAMS))
        self.toolchains = [
            path for path in self._resolved([*wanted, *self._programs]) if path not in self._programs
        ]
        elsewhere = (
            path
            for path in (*self.toolchains, *os.get_exec_path(environ))
            if not path.startswith((f"{home}/", "/usr/"))
        )
        self.inodes = {path: os.lstat(path).st_ino if os.path.lexists(path) else 0 for path in elsewhere}
        # Editors put the scripts that they want run in the temporary folder.
        self._system = self._resolved([*_matching(_SYSTEM), tempfile.gettempdir()])
        self._system += filter(os.path.islink, ("/var/run", "/var/lock"))
        self.devices = self._resolved(_matching(_DEVICES, "/dev"))
        logins = [f"/run/user/{os.getuid()}", *_matching(_LOGINS, home)]
        logins += [copy.source for copy in self.settings.copies.values() if copy.lost_secret]
        self.logins = [os.path.realpath(path) for path in logins if os.path.exists(path)]
        secrets = map(os.path.realpath, _matching(_SYSTEM_SECRETS))
        self.system_secrets = [path for path in secrets if os.access(path, os.R_OK)]

    def readable(self, *, sealed: bool = False) -> list[str]:
        return [*self._programs, *self.toolchains, *self._system * (not sealed)]

    def _toolchains(self, environ: Mapping[str, str]) -> Iterator[str]:
        yield str(Path.home())
        yield from (f"{self.home}/{name}" for name in (*_MANAGERS.split(), *INSTALLS, *_IN_HOME.split()))
        yield from (environ.get(name, "") for name in _MANAGER_VARIABLES.split())
        prefixes = filter(None, (environ.get("VIRTUAL_ENV"), sys.prefix, sys.base_prefix))
        for folder in (*os.get_exec_path(environ), *(f"{prefix}/bin" for prefix in prefixes)):
            yield from self._installation(folder := os.path.normpath(folder))
            if folder.startswith(f"{self.home}/"):
                self.stamps[folder] = stamp(folder)
                # A program there is often a link into the place where its installer unpacked it.
                for link in filter(os.path.islink, _matching("*", folder)):
                    if (way := way_to(link, trusted_only=True)) and os.path.isfile(way[-1]):
                        yield from (link, *self._installation(os.path.dirname(way[-1]), of_link=True))
        # Cargo reads it from any folder beneath the home folder, and fails if it cannot.
        if (cargo := self.settings.copies.get(CARGO)) and not cargo.lost_secret:
            yield cargo.source
        authorities = [environ.get(name, "") for name in CA_VARIABLES.split()] + self.settings.certificates()
        yield from filter(os.path.isfile, map(os.path.expanduser, authorities))
        for path in self.settings.programs():
            if os.path.isdir(path):
                yield from self._installation(path)
            elif way := way_to(path, trusted_only=True):
                yield from (path, *self._installation(os.path.dirname(way[-1]), of_link=True))

    def _installation(self, folder: str, *, of_link: bool = False) -> Iterator[str]:
        """What it takes to run the programs in `folder`."""
        above, name = os.path.split(folder)
        for holder in (Path(folder), *Path(folder).parents):
            if holder.name in (*_MANAGERS.split(), "node_modules", "vendor"):
                yield str(holder)
        if name in ("bin", "sbin", "condabin") or not of_link:
            yield folder
        if name in ("bin", "sbin", "condabin") and above not in (self.home, f"{self.home}/.local"):
            yield from (f"{above}/{beside}" for beside in ("bin", *_BESIDE_PROGRAMS.split()))

    def _resolved(self, paths: Iterable[str]) -> list[str]:
        """Leaves out the home folder and those above it, and whatever lies in another of the paths."""
        ways = (way_to(path, trusted_only=True) for path in paths if os.path.exists(path))
        found: list[str] = []
        for path in sorted({step for way in ways for step in way}, key=lambda path: path.split("/")):
            if not f"{self.home}/".startswith(f"{path.rstrip('/')}/"):
                found += [] if found and path.startswith(f"{found[-1]}/") else [path]
        return found


def way_to(path: str, *, trusted_only: bool = False) -> list[str]:
    """The symbolic links through which an absolute path leads, and last its real path.

    With `trusted_only` it is empty if a link leads out of a folder in which a job could have planted it.
    """
    links, place, parts = list[str](), "/", path.split("/")[::-1]
    while parts and len(links) <= _MOST_LINKS:
        step = os.path.normpath(os.path.join(place, parts.pop()))
        if not os.path.islink(step):
            place = step
            continue
        if trusted_only and not real(step).is_relative_to(place) and not why_forbidden(Path(place)):
            return []
        links.append(step)
        target = os.readlink(step)
        place, parts = "/" if target.startswith("/") else place, parts + target.split("/")[::-1]
    return [] if parts else [*links, place]


def _matching(patterns: str, folder: str = "/") -> list[str]:
    found = (name for pattern in patterns.split() for name in glob.glob(pattern, root_dir=folder))
    return [os.path.join(folder, name) for name in found]
