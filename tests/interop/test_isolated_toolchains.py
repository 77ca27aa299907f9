"""Real toolchains and git filters in an isolated job: break the code in the copy, and its tests fail."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.projects import (
    BACK_ENDS,
    apply,
    commit_all,
    done,
    git,
    large,
    on_branch,
    repository,
    serve_on,
    write,
)

pytestmark = pytest.mark.interop
# A server in this process strips the environment, and an install may need its proxies and certificates.
TERMINAL = dict(os.environ)


@pytest.fixture(params=BACK_ENDS)
def server(mur, request):
    return serve_on(mur, request.param)


def shell(folder, command):
    subprocess.run(command, shell=True, cwd=folder, env=TERMINAL, check=True)


def require_tests_see_the_copy(server, project, test, source):
    """The tests pass as they are, fail on the assertion once `source` is broken, and pass in the original."""
    run_id = server.run(test, f"sed -i s/42/41/ {source} && {test}", cwd=project, isolation="copy")["run_id"]
    whole, broken = server.all_jobs(run_id)
    assert whole["state"] == "done", whole
    assert broken["state"] == "failed"
    assert "got 41" in server.output(run_id, job=1, grep="got 41")
    shell(project, test)


@pytest.mark.parametrize("source", ["src/answer/__init__.py", "answer/__init__.py"], ids=["pth", "finder"])
def test_an_editable_python_package(server, mur, source):
    pyproject = (
        '[build-system]\nrequires = ["setuptools>=64"]\nbuild-backend = "setuptools.build_meta"\n'
        '[project]\nname = "answer"\nversion = "1"\ndependencies = ["six"]\n'
        '[project.scripts]\ncheck = "answer:check"\n'
    )
    code = "import six\nANSWER = 42\ndef check():\n    assert ANSWER == 6 * 7, f'got {ANSWER}'\n"
    ignored = ".venv/\n*.egg-info/\n__pycache__/\n"
    project = repository(mur.project, {"pyproject.toml": pyproject, source: code, ".gitignore": ignored})
    shell(project, f"{sys.executable} -m venv --without-pip .venv")
    shell(project, f"{sys.executable} -m pip --python .venv/bin/python install -e .")
    require_tests_see_the_copy(server, project, ".venv/bin/check", source)


def test_an_npm_workspace(server, mur):
    app = {
        "name": "app",
        "dependencies": {"@demo/answer": "*", "is-number": "7.0.0"},
        "scripts": {"test": "node test.js"},
    }
    files = {
        "package.json": json.dumps({"private": True, "workspaces": ["packages/*"]}),
        "packages/answer/package.json": json.dumps({"name": "@demo/answer", "version": "1.0.0"}),
        "packages/answer/index.js": "module.exports = 42",
        "packages/app/package.json": json.dumps(app),
        "packages/app/test.js": "const a = require('@demo/answer'); require('is-number')(a);"
        "require('assert')(a == 6 * 7, `got ${a}`)",
        ".gitignore": "node_modules\n",
    }
    project = repository(mur.project, files)
    shell(project, "npm install --no-audit --no-fund")
    write(project, large("node_modules"))
    require_tests_see_the_copy(server, project, "npm test -w app", "packages/answer/index.js")


def test_a_cargo_project(server, mur):
    files = {
        "Cargo.toml": '[package]\nname = "answer"\nversion = "0.1.0"\nedition = "2021"\n',
        "src/lib.rs": 'pub const A: u8 = 42;\n#[test]\nfn it() { assert!(A == 6 * 7, "got {}", A) }\n',
        ".gitignore": "/target\n",
    }
    project = repository(mur.project, files)
    shell(project, "cargo test --lib --offline")
    write(project, large("target"))
    require_tests_see_the_copy(server, project, "cargo test --lib --offline", "src/lib.rs")


def test_git_crypt_keeps_the_branch_encrypted(server, mur):
    project = repository(mur.project, {".gitattributes": "secret* filter=git-crypt diff=git-crypt\n"})
    shell(project, "git-crypt init")
    commit_all(write(project, {"secret": "plain\n", "secret-kept": "plain\n"}))
    job = done(server, "git status --short; cat secret; echo more >> secret", project)
    assert job["output"] == "plain\n"
    assert on_branch(project, job) == ["M\tsecret"]
    assert git(project, "cat-file", "blob", f"{job['branch']}:secret").startswith("\0GITCRYPT")
    git(project, "merge", "-q", job["branch"])
    assert (project / "secret").read_text() == "plain\nmore\n"


def test_lfs_files_are_whole_in_the_copy_and_pointers_on_the_branch(server, mur):
    project = repository(mur.project, {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"})
    git(project, "lfs", "install", "--local")
    commit_all(write(project, {"a.bin": "old\n"}))
    commit_all(write(project, {"a.bin": "large\n"}))
    job = done(server, "cat a.bin; git cat-file --filters HEAD~:a.bin; echo new > b.bin", project)
    assert job["output"] == "large\nold\n"
    assert git(project, "cat-file", "blob", f"{job['branch']}:b.bin").startswith("version https://git-lfs")
    assert git(project, "cat-file", "--filters", f"{job['branch']}:b.bin") == "new"
    apply(server, job)
    assert (project / "b.bin").read_text() == "new\n"


def test_a_linked_worktree_of_a_reftable_repository_has_its_own_head(server, mur):
    if subprocess.run(["git", "init", "-q", "--ref-format=reftable", mur.folder / "probe"]).returncode:
        pytest.skip("this git is older than 2.45")
    main, linked = repository(mur.project, {"f": "1\n"}, "--ref-format=reftable"), mur.folder / "linked"
    git(main, "worktree", "add", "-qb", "side", linked)
    commit_all(write(linked, {"f": "2\n"}), "On the side")
    look = "git branch --show-current; git log -1 --format=%s; git log -1 --format=%s main; git status -s"
    assert done(server, look, linked)["output"] == "side\nOn the side\nStart\n"
    git(linked, "checkout", "-q", "--detach")
    assert done(server, look, linked)["output"] == "On the side\nStart\n"
