"""Keeping what jobs write to git's hooks and config out of the user's repository.

Git runs these unconfined, and an editor calls git all day. Plain settings, which run nothing, are let
through. The rest is held back in the job's record until a person approves it.
"""

import os
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mur_mcp.config.home import Home
from mur_mcp.errors import MurError, quoted
from mur_mcp.files import Opener, folder_within, locked, replacing, write_whole
from mur_mcp.records.folder import remove_tree
from mur_mcp.workspace.changes import open_guards, store_kept
from mur_mcp.workspace.git import (
    Checkout,
    Guard,
    git_without_repository,
    hooks_in,
    inodes,
    leads_to,
    read_control_file,
)
from mur_mcp.workspace.snapshot import is_among

_FILTER = re.compile(r"filter\..*\.(clean|process)", re.DOTALL)
_ADDRESS = re.compile(r"(remote|submodule)\..*\.(url|pushurl)|branch\..*\.(push)?remote|remote\.pushdefault")
_PLAIN = re.compile(
    r"remote\..*\.(fetch|push|tagopt|prune|mirror|promisor|partialclonefilter|gh-resolved|skipdefaultupdate)"
    r"|branch\..*\.(merge|rebase|description|vscode-merge-base|gh-merge-base)|branch\.autosetup\w+"
    r"|submodule\.(.*\.(active|branch|ignore|shallow)|active|recurse)|user\.(name|email)"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|safecrlf|eol|quotepath|sparsecheckout(cone)?|splitindex|untrackedcache|longpaths|abbrev)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)"
    r"|(index|color|advice|rerere|status)\..*|pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)"
    r"|fetch\.prune|rebase\.auto\w+|merge\.(ff|conflictstyle)|init\.defaultbranch|gc\.auto"
    r"|(commit|tag)\.gpgsign"
    r"|lfs\.(repositoryformatversion|.*\.(access|locksverify))|blame\.ignorerevsfile"
)
_CONFIG_LINK = (stat.S_IFLNK, "hooks/.config")

ControlFile = tuple[int, str] | None
Settings = dict[str, list[str]]
HeldBack = dict[str, tuple[ControlFile, ControlFile]]


def take_back(home: Home, guard: Guard, opener: Opener) -> HeldBack:
    """Puts back what is not plain. Returns each such file as it was, and as the job wanted it."""
    now, git_dirs = guard.now(opener)
    for git_dir in git_dirs:
        opener.open(git_dir, writable=True)
    if copied := [each for each in git_dirs if now.get(f"{each}/config") == _CONFIG_LINK]:
        for git_dir in copied:
            _mend_copied_config(git_dir)
        now, git_dirs = guard.now(opener)
    held: HeldBack = {}
    for path in sorted(guard.files.keys() | now.keys()):
        was, found = guard.files.get(path), now.get(path)
        if was != found and not _is_the_users(guard, path):
            wanted = _acceptable(home, guard, git_dirs, path, was, found)
            if wanted != found:
                opener.open(path, writable=True)
                _write(path, wanted)
                held[path] = was, found
    for git_dir, (private, _) in guard.private.items():
        if (before := read_control_file(f"{private}.before")) and git_dir in git_dirs:
            held |= _bring_in(home, guard, git_dir, str(private), before)
    return held


def _mend_copied_config(git_dir: str) -> None:
    """A job that copies a guarded repository copies the link that the sandbox shows in its config's place."""
    with (
        suppress(OSError),
        folder_within("/", git_dir) as top,
        folder_within("/", f"{git_dir}/hooks") as hooks,
    ):
        os.rename(".config", "config", src_dir_fd=hooks, dst_dir_fd=top)


def _is_the_users(guard: Guard, path: str) -> bool:
    """Whether the kernel kept the jobs from it. A config that was replaced is open to them again."""
    for git_dir, (private, (folder, config)) in guard.private.items():
        now, is_hook = inodes(git_dir), is_among(path, (f"{git_dir}/hooks",))
        is_config = path == f"{git_dir}/config" and now[1] == config
        was_mounted = os.path.exists(f"{private}.before") and not os.path.exists(f"{private}.open")
        if was_mounted and now[0] == folder and (is_hook or is_config):
            return True
    return False


def _acceptable(
    home: Home, guard: Guard, git_dirs: list[str], path: str, was: ControlFile, found: ControlFile
) -> ControlFile:
    """What may stay at `path`."""
    known = sorted({*git_dirs, *guard.private}, reverse=True)
    git_dir = next((each for each in known if path.startswith(f"{each}/")), "")
    if path.endswith("/.git"):
        # The git folder that it leads to is looked at like any other.
        return found if not found or guard.covers(leads_to(path, found)) else was
    if not found and git_dir and git_dir not in git_dirs:
        # It went with its repository.
        return None
    if git_dir not in guard.private and git_dir and found in guard.files.values():
        # A repository of the user's was moved.
        return found
    if path == f"{git_dir}/commondir":
        return found if found and found[1] == "../..\n" and "/worktrees/" in path else was
    if is_among(path, (f"{git_dir}/hooks",)) or any(
        each and each[0] == stat.S_IFLNK for each in (was, found)
    ):
        return was
    before, after = (each[1] if each else "" for each in (was, found))
    text, is_whole = _with_settings(home, before, before, after, lambda k, v: _is_plain(guard, path, k, v))
    return found if is_whole else ((was or found or (0o100644,))[0], text)


def _bring_in(home: Home, guard: Guard, git_dir: str, private: str, before: tuple[int, str]) -> HeldBack:
    """From the hooks and the config that the sandbox gave the jobs in place of the real ones."""
    own, path, held = hooks_in(private), f"{git_dir}/config", HeldBack()
    after, real = own.pop(f"{private}/.config", None), read_control_file(path)
    # `git init` tries a chmod on the config. Through the link it sees no effect, and leaves this mode.
    if after and stat.S_IMODE(after[0]) == 0o677 and "filemode = true" in before[1]:
        after = after[0], after[1].replace("filemode = false", "filemode = true")
    if after and real and after[1] != before[1] and stat.S_ISREG(after[0]) and stat.S_ISREG(real[0]):
        text, is_whole = _with_settings(
            home, real[1], before[1], after[1], lambda k, v: _is_plain(guard, path, k, v)
        )
        if text != real[1]:
            _write(path, (real[0], text))
        if not is_whole:
            held[path] = before, after
    for name, hook in own.items():
        path = f"{git_dir}/hooks{name.removeprefix(private)}"
        if hook not in (guard.files.get(path), now := read_control_file(path)) and not name.endswith(".lock"):
            held[path] = now, hook
    return held


def _is_plain(guard: Guard, file: str, key: str, value: str) -> bool:
    if _ADDRESS.fullmatch(key):
        # `ext::` runs a command, and a push to a repository that a job made would run that one's hooks.
        places = (os.path.realpath(Path(top, value.removeprefix("file://"))) for top in guard.tops)
        ours = [place for place in places if guard.covers(place) and place not in guard.tops]
        inside = (f"{place}{ending}" for place in ours for ending in ("/HEAD", "/.git", ".git"))
        return not re.match(r"-|[\w+.-]+::", value) and not any(map(os.path.lexists, inside))
    if key == "core.worktree":
        return "/modules/" in file and guard.covers(os.path.realpath(Path(file).parent / value))
    return bool(_PLAIN.fullmatch(key))


@contextmanager
def _as_file(home: Home, text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=home.private / "guards") as folder:
        (file := Path(folder, "config")).write_bytes(os.fsencode(text))
        yield file


def _settings(home: Home, text: str) -> Settings:
    found = defaultdict(list)
    with _as_file(home, text) as file:
        for _, key, value in git_without_repository(file.parent).config(f"--file={file}"):
            found[key].append(value)
    return found


def _with_settings(
    home: Home, target: str, before: str, after: str, is_allowed: Callable[[str, str], bool]
) -> tuple[str, bool]:
    """The config `target` with the allowed changes from `before` to `after`, and whether those were all."""
    try:
        present, old, new = (_settings(home, text) for text in (target, before, after))
    except MurError:
        return target, False
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    allowed = [key for key in changed if all(is_allowed(key, value) for value in new.get(key, [""]))]
    with _as_file(home, target) as file:
        git = git_without_repository(file.parent)
        for key in (key for key in allowed if present.get(key) != new.get(key)):
            git("config", f"--file={file}", "--unset-all", "--", key, accept=(0, 5))
            for value in new.get(key, ()):
                git("config", f"--file={file}", "--add", "--", key, value)
        return os.fsdecode(file.read_bytes()), allowed == changed


def _write(path: str, version: ControlFile) -> None:
    """Through no link. A file is written in place, since replacing it would lift other jobs' guard."""
    parent, name = os.path.split(path)
    if version and os.path.realpath(parent) == parent:
        os.makedirs(parent, exist_ok=True)
    with suppress(FileNotFoundError, NotADirectoryError), folder_within("/", parent) as folder:
        present = read_control_file(path)
        if not present and os.path.isdir(path):
            remove_tree(Path(path))
        if not version:
            os.unlink(name, dir_fd=folder)
        elif version[0] == stat.S_IFLNK:
            with replacing(name, dir_fd=folder) as draft:
                os.symlink(version[1], draft, dir_fd=folder)
        elif present and present[0] == version[0] and name == "config" and _can_be_rewritten(path):
            with open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder), "wb") as file:
                file.write(os.fsencode(version[1]))
                file.truncate()
        else:
            write_whole(name, os.fsencode(version[1]), mode=version[0] & 0o777, dir_fd=folder)


def _can_be_rewritten(path: str) -> bool:
    return os.lstat(path).st_nlink == 1 and os.access(path, os.W_OK)


def approved_versions(home: Home, held: HeldBack) -> dict[str, ControlFile]:
    """What each file is to be. A hook that the user has changed since is a conflict."""
    versions = {}
    for path, (was, wanted) in held.items():
        versions[path], now = wanted, read_control_file(path)
        if path.endswith(("/config", "/config.worktree")) and now and wanted and stat.S_ISREG(wanted[0]):
            text, _ = _with_settings(home, now[1], was[1] if was else "", wanted[1], lambda *_: True)
            versions[path] = now[0], text
        elif now not in (was, wanted):
            what = f"conflict in {quoted(path, 200)}, which has changed since the job"
            raise MurError("E-GIT-002", what, "nothing was changed; move it aside first")
    return versions


def let_through(home: Home, versions: dict[str, ControlFile]) -> None:
    """Writes them as the user's own, so that jobs which are still running do not put them back."""
    with locked(home.private / "guards"):
        for path, version in versions.items():
            _write(path, version)
        for file, guard in open_guards(home).items():
            files = {**guard.files, **{path: each for path, each in versions.items() if guard.covers(path)}}
            store_kept(file, replace(guard, files={path: each for path, each in files.items() if each}))


def with_filters(home: Home, checkout: Checkout) -> Checkout:
    """Adds the user's filters, which a commit needs, without what a running job may have planted."""
    repository = checkout.repository
    if not repository.exists:
        return checkout
    config, guards = str(repository.common_dir / "config"), open_guards(home)
    listed = repository.git.config()
    filters = {key: value for _, key, value in listed if _FILTER.fullmatch(key)}
    # Asked twice, for a job that starts or ends while git is read.
    if guard := next((each for each in (guards | open_guards(home)).values() if config in each.files), None):
        own = {key: value for scope, key, value in listed if scope in ("system", "global")}
        theirs = [
            path
            for path in guard.files
            if path.startswith(f"{repository.common_dir}/") or "/.git" not in path
        ]
        for path in theirs:
            if not is_among(path, [f"{repository.common_dir}/{name}" for name in ("hooks", "modules")]):
                with suppress(MurError), _as_file(home, guard.files[path][1]) as file:
                    found = repository.git.config(f"--file={file}", "--includes", source="--show-origin")
                    own |= {
                        k: v
                        for origin, k, v in found
                        if origin == f"file:{file}" or not guard.covers(origin[5:])
                    }
        filters = {key: value for key, value in own.items() if _FILTER.fullmatch(key)}
        # git-lfs reads the repository's config for itself, and runs its extensions.
        if any(key.startswith("lfs.extension.") and own.get(key) != value for _, key, value in listed):
            filters |= dict.fromkeys(("filter.lfs.clean", "filter.lfs.process"), "false")
    return replace(checkout, settings=checkout.settings | filters)
