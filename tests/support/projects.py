"""Projects for isolated jobs to work on."""

import os
import stat
import subprocess
from pathlib import Path

BACK_ENDS = ("namespaces", "landlock")
AS_JOB = "export GIT_{AUTHOR,COMMITTER}_NAME=Job GIT_{AUTHOR,COMMITTER}_EMAIL=job@example.invalid; set -e"
_GIT_OPTIONS = (
    "user.name=Test",
    "user.email=test@example.invalid",
    "protocol.file.allow=always",
    "gc.auto=0",
)


def write(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def git(folder, *arguments):
    options = [word for option in _GIT_OPTIONS for word in ("-c", option)]
    done = subprocess.run(["git", *options, *map(str, arguments)], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return os.fsdecode(done.stdout).strip()


def commit_all(folder, message="Start"):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message)
    return folder


def repository(folder, files, *init_options):
    git(write(folder, files), "init", "-q", "-b", "main", *init_options)
    return commit_all(folder)


def large(folder, count=600):
    """Files enough that an ignored folder of them is shared and not copied."""
    return {f"{folder}/bulk/{number}": "" for number in range(count)}


def tree(folder):
    """Every path outside .git, with its mode and its content or target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in {*folders, *files} - {".git"}:
            mode = (path := Path(parent, name)).lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[str(path.relative_to(folder))] = (oct(mode), content)
        folders[:] = [name for name in folders if name != ".git"]
    return found


def modes_and_contents(path):
    """Like `tree`, but nested, and it opens each path for as long as it looks at it."""
    if path.is_symlink():
        return os.readlink(path)
    mode = path.stat().st_mode
    path.chmod(mode | 0o700)
    if path.is_dir():
        inside = {name: modes_and_contents(path / name) for name in set(os.listdir(path)) - {".git"}}
    else:
        inside = path.read_text()
    path.chmod(mode)
    return oct(mode), inside


def on_branch(folder, job):
    """What the job's branch changes of HEAD."""
    return git(folder, "diff", "--name-status", "--no-renames", "HEAD", job["branch"]).splitlines()


def done(server, task, cwd, isolation="worktree", **options):
    job = server.job(task, cwd=cwd, isolation=isolation, **options)
    assert job["state"] == "done", job
    return job


def apply(server, job, **options):
    return server.call("mur_job_apply", run_id=job["run_id"], job=job["job"], **options)


def refused_apply(server, job, **options):
    return server.error("mur_job_apply", run_id=job["run_id"], job=job["job"], **options)


def serve_on(mur, back_end, **host):
    mur.configure(host=mur._settings.get("host", {}) | {"sandbox": back_end} | host)
    return mur.serve()


def undo(server, job, **options):
    return server.call("mur_job_undo", run_id=job["run_id"], job=job["job"], **options)


def refused_undo(server, job, **options):
    return server.error("mur_job_undo", run_id=job["run_id"], job=job["job"], **options)


def state_of(server, job):
    return server.all_jobs(job["run_id"])[job["job"]].get("changes")


def contents(folder):
    """Each file's content and each link's target, by path."""
    return {path: content for path, (_, content) in tree(folder).items() if content is not False}
