"""mur_job_output with `file`."""

import base64

from tests.support.mur import until
from tests.support.projects import done, large, repository, write

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def test_changed_and_ignored_files_come_back(either_server, mur):
    project = repository(mur.project, {"sub/f": "", ".gitignore": "dist/\ndeps/\n"})
    write(project, large("sub/deps"))
    task = "mkdir dist; for f in f dist/x deps/y; do echo in $f > $f; done; ln -s f link"
    job = done(either_server, f"{task}; echo {PNG} | base64 -d > dist/plot.png", project / "sub")
    for name, text in {
        "f": "f",
        "sub/f": "f",
        f"{project}/sub/f": "f",
        "link": "f",
        "dist/x": "dist/x",
        "deps/y": "deps/y",
    }.items():
        assert either_server.output(job["run_id"], job=0, file=name) == f"in {text}\n"
    reply = either_server.raw("mur_job_output", {"run_id": job["run_id"], "job": 0, "file": "dist/plot.png"})
    (image,) = [part for part in reply.content if part.type == "image"]
    assert base64.b64decode(image.data) == base64.b64decode(PNG)


def test_files_of_the_jobs_folder_and_tmp_come_back(server):
    job = server.job("echo work > f; echo tmp > /tmp/g; echo printed")
    for name, text in {"f": "work", "work/f": "work", "/tmp/g": "tmp", "out/result.txt": "printed"}.items():
        assert server.output(job["run_id"], job=0, file=name) == f"{text}\n"


def test_nothing_outside_them_comes_back(server, mur):
    outside = write(mur.folder / "outside", {"f": "secret"})
    project = write(mur.project, {"given": "secret"})
    links = f"ln -s {outside}/f link; ln -s {outside} folder; ln -s {outside}/f /tmp/link; mkfifo pipe"
    plain, isolated = server.job(links), done(server, links, project, "copy")
    running = server.start(f"{links}; echo mine > own; echo ready; sleep 600", cwd=project, isolation="copy")
    until(lambda: server.status(running)["jobs"][0]["output"])
    assert server.output(running, job=0, file="own") == "mine\n"
    names = [
        "link",
        "folder/f",
        "/tmp/link",
        "pipe",
        f"{outside}/f",
        "../../../../store.sqlite3",
        "given",
        "work/given",
        "snapshot",
        ".",
        "a\0",
    ]
    for run_id in (plain["run_id"], isolated["run_id"], running):
        for name in names:
            assert "secret" not in server.error("mur_job_output", run_id=run_id, job=0, file=name)
