"""Over random trees, edits and git settings: apply and undo are exact, and nothing is lost."""

import os
import random
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.projects import (
    AS_JOB,
    BACK_ENDS,
    apply,
    commit_all,
    contents,
    done,
    git,
    serve_on,
    tree,
    undo,
    write,
)

SEEDS = range(int(os.environ.get("MUR_TEST_SEEDS", "1")))
NAMES = ["a", "b.txt", "c d", "é", ":x", "-n", 'q"\\', "line\nbreak", "*", "s.secret", "B.TXT"]
CONTENTS = [b"", b"one\ntwo\n", b"one\r\ntwo\r\n", b"mixed\r\nends\n", b"\0\xff\r\n", b"$Id$\n", b"no end"]
ROT13 = "tr a-zA-Z n-za-mN-ZA-M"
# Options for `git init`, config, and attributes.
SETTINGS = {
    "plain": ([], {}, ""),
    "sha256": (["--object-format=sha256"], {"core.splitIndex": "true", "index.version": "4"}, ""),
    "autocrlf": ([], {"core.autocrlf": "true", "core.safecrlf": "warn"}, ""),
    "eol": ([], {"core.autocrlf": "input"}, "* text=auto\n*.txt text eol=crlf ident\n"),
    "filter": (
        [],
        {"filter.r.clean": ROT13, "filter.r.smudge": ROT13},
        "*.secret filter=r\na filter=r -diff\n",
    ),
    "no modes": (
        [],
        {"core.fileMode": "false", "status.showUntrackedFiles": "no", "diff.noprefix": "true"},
        "",
    ),
    "sparse": ([], {}, ""),
    "no git": None,
}


def paths_in(folder):
    return sorted(set(tree(folder)) - {".gitattributes"})


def random_edit(rng, folder):
    """A command for the folder as it is now. It never goes through a link."""
    paths = paths_in(folder)
    folders = [path for path in paths if (folder / path).is_dir() and not (folder / path).is_symlink()]
    files = [path for path in paths if (folder / path).is_file() and not (folder / path).is_symlink()]
    new = shlex.quote(f"./{rng.choice(['.', '.', *folders])}/{rng.choice(NAMES)}")
    old = shlex.quote(f"./{rng.choice(paths)}") if paths else new
    file = shlex.quote(f"./{rng.choice(files)}") if files else None
    content = "printf '" + "".join(f"\\{byte:03o}" for byte in rng.choice(CONTENTS)) + "'"
    edits = [
        *[f"rm -rf {new}; {content} > {new}"] * 4,
        *[f"rm -rf {new}; mkdir {new}; {content} > {new}/a"] * 2,
        f"rm -rf {new}; mkdir {new}",
        f"rm -rf {old}; mkdir {old}; {content} > {old}/b.txt",
        f"rm -rf {old}; {content} > {old}",
        f"rm -rf {old}; ln -s {shlex.quote(rng.choice(['..', '/nowhere', *NAMES]))} {old}",
        f"rm -rf {old}",
        f"mv -T {old} {new}",
    ]
    if file:
        edits += [f"{content} >> {file}"] * 3 + [f"chmod {rng.choice(['755', '600', '644'])} {file}"] * 2
    return rng.choice(edits)


def edit_randomly(rng, folder, count):
    script = []
    for _ in range(count):
        script.append(random_edit(rng, folder))
        subprocess.run(["sh", "-c", f"umask 022; {script[-1]}"], cwd=folder, capture_output=True)
    return "\n".join(["umask 022", *script, "true"])


def random_project(rng, folder, setting):
    folder.mkdir()
    edit_randomly(rng, folder, 20)
    if SETTINGS[setting]:
        options, config, attributes = SETTINGS[setting]
        git(folder, "init", "-q", *options)
        for key, value in config.items():
            git(folder, "config", key, value)
        commit_all(write(folder, {".gitattributes": attributes, "left out/f": "kept\n"}))
        if setting == "sparse":
            git(folder, "sparse-checkout", "set", "--no-cone", "/*", "!/left out/")
        edit_randomly(rng, folder, 3)
        git(folder, "add", "-A")
    edit_randomly(rng, folder, 3)
    return folder


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_applying_gives_the_tree_that_running_in_place_gives(mur, setting, seed):
    rng = random.Random(f"{setting} {seed}")
    server = serve_on(mur, BACK_ENDS[(seed + list(SETTINGS).index(setting)) % 2])
    project = random_project(rng, mur.folder / "random", setting)
    # The second job gets the first one's copy.
    for attempt in range(2):
        in_place = shutil.copytree(project, mur.folder / f"in-place-{attempt}", symlinks=True)
        script, before = edit_randomly(rng, in_place, 12), tree(project)
        job = done(server, script, project, "worktree" if SETTINGS[setting] else "copy")
        assert tree(project) == before
        if "changes" in job:
            apply(server, job, paths=["."])
            assert tree(project) == tree(in_place)
            undo(server, job)
            assert tree(project) == before
            apply(server, job, paths=["."])
        assert tree(project) == tree(in_place)
        if "branch" in job:
            git(in_place, "add", "-A")
            expected = git(in_place, "ls-tree", "-r", git(in_place, "write-tree"))
            assert git(project, "ls-tree", "-r", job["branch"]) == expected
        else:
            assert not SETTINGS[setting] or git(in_place, "status", "-s") == git(project, "status", "-s")


GIT_COMMANDS = [
    "git add -A; git commit -qm job",
    "git stash -q",
    "git stash -qu",
    "git checkout -q -- .",
    "git clean -qfd",
    "git reset -q --hard",
    "git checkout -qb side; git add -A; git commit -qm side; git checkout -q -",
]


def users_edit(rng, folder, count):
    """Each content that the user writes is new, so that its loss would show."""
    edit_randomly(rng, folder, count)
    files = [
        path for path in paths_in(folder) if (folder / path).is_file() and not (folder / path).is_symlink()
    ]
    for path in rng.sample(files, min(len(files), count)):
        (folder / path).write_bytes(b"user %d\n" % rng.getrandbits(60) + (folder / path).read_bytes())


def marks(folder):
    texts = (content for content in contents(folder).values() if isinstance(content, bytes))
    return {mark for text in texts for mark in re.findall(rb"user \d+\n", text)}


def attempt(server, tool, job, project, **options):
    """Returns whether it went ahead. If it did not, it named a conflict and changed nothing."""
    before = tree(project)
    reply = server.raw(tool, {"run_id": job["run_id"], "job": 0, **options})
    if reply.is_error:
        assert "conflict in" in reply.content[0].text
        assert tree(project) == before
    return not reply.is_error


@pytest.mark.parametrize(
    "first_seed",
    [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(4, 4 + 60 * len(SEEDS), 4))],
)
def test_with_edits_on_both_sides_undo_is_exact_and_nothing_is_lost(mur, first_seed):
    server = serve_on(mur, BACK_ENDS[first_seed // 4 % 2])
    for seed in range(first_seed, first_seed + 4):
        rng, isolation = random.Random(seed), ("none", "copy", "none", "worktree")[seed % 4]
        project = random_project(
            rng, mur.folder / f"random-{seed}", rng.choice(["plain", "autocrlf", "no modes"])
        )
        users_edit(rng, project, 2)
        trial, before = shutil.copytree(project, mur.folder / f"trial-{seed}", symlinks=True), tree(project)
        script = [f"{AS_JOB}; set +e", edit_randomly(rng, trial, 6), rng.choice([*GIT_COMMANDS, ""])]
        job = done(server, "\n".join([*script, "mkdir last; echo job > last/f"]), project, isolation)
        if isolation == "none":
            after = tree(project)
            undo(server, job)
            assert tree(project) == before, seed
            apply(server, job)
            assert tree(project) == after, seed
        earlier = marks(project)
        users_edit(rng, project, rng.randrange(4))
        edited, new = tree(project), marks(project) - earlier
        there, back = ("mur_job_undo", "mur_job_apply")[:: 1 if isolation == "none" else -1]
        if attempt(server, there, job, project, paths=["."]):
            assert new <= marks(project), seed
            assert attempt(server, back, job, project, paths=["."]), seed
            assert tree(project) == edited, seed
