"""What a job can read, and the hint that names the grant for the rest. The lanes run it as root and not."""

import json
import os
import re

import pytest

from tests.support.mur import PROGRAM

pytestmark = pytest.mark.needs("files")

CANARIES = (
    "code/sibling/.env",
    "Documents/taxes",
    "notes",
    ".fly/config.yml",
    ".pulumi/credentials.json",
    ".config/composer/auth.json",
    ".local/share/uv/credentials/credentials.toml",
    ".config/mise/config.toml",
    "dotfiles/zshrc",
    "Library/Application Support/Claude/claude_desktop_config.json",
    ".ssh/id_ed25519",
)
PROGRAMS = (
    ".fly/bin/fly",
    ".pulumi/bin/pulumi",
    ".config/composer/vendor/bin/phpunit",
    ".pyenv/shims/python9",
    "code/sibling/.venv/bin/black",
)


def hinted(job):
    return json.loads(re.search(r"pass grants: (\{.*?\})", job["advice"])[1])


def program(path, line="echo ran"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def test_a_default_job_finds_no_canary_and_a_grant_opens_each(backend, mur, user):
    home = user.home
    user.write({name: f"[env]\nX = 'CANARY-{number}'\n" for number, name in enumerate(CANARIES)})
    user.write({"code/app/.env": "CANARY-own\n", ".local/share/tool/1/lib/data": "ran\n"})
    (home / ".zshrc").symlink_to("dotfiles/zshrc")
    for name in PROGRAMS:
        program(home / name)
    program(home / ".local/share/tool/1/bin/tool", f"cat {home}/.local/share/tool/1/lib/data")
    (home / ".local/bin").mkdir()
    (home / ".local/bin/tool").symlink_to("../share/tool/1/bin/tool")
    folders = [str((home / name).parent) for name in (*PROGRAMS, ".local/bin/tool")]
    server = mur.serve(env={"PATH": ":".join([*folders, os.environ["PATH"]])})
    named = " ".join(f"'{home}/{name}'" for name in (*CANARIES, ".zshrc"))
    search = f"(cat {named}; grep -Rh CANARY- ~ {home} .; env) 2>&- | grep -o 'CANARY-\\w*' | sort -u"
    project = home / "code/app"

    assert server.job(search, cwd=project)["output"] == "CANARY-own\n"
    tools = server.job("fly; pulumi; phpunit; python9; black; tool", cwd=project)
    assert tools["output"] == "ran\n" * 6
    granted = mur.shell(filesystem={"read": [f"~/{name}" for name in CANARIES]})
    assert len(server.job(search, cwd=project, agent=granted)["output"].split()) == len(CANARIES) + 1

    # This stands for any other disk or home folder: every Linux has it, and no default lists it.
    refused = server.job("ls /var/spool", cwd=project)
    assert (refused["state"], hinted(refused)) == ("failed", {"read": ["/var/spool"]})
    for grant in ("/var/spool", "/"):
        assert server.job("ls /var/spool", agent=mur.shell(filesystem={"read": [grant]}))["state"] == "done"


def test_nothing_that_a_job_plants_widens_what_the_next_one_reads(backend, mur, user):
    user.write({"code/app/.venv/bin/activate": "", "private/key": "CANARY", "private/bin/key": "CANARY"})
    project, private = user.home / "code/app", user.home / "private"
    env = {"PATH": f"{project}/.venv/bin:{project}/tools:{os.environ['PATH']}"}
    plant = f"ln -s {private} .venv/lib; ln -s {private} tools; ln -s {private}/bin/key .venv/bin/key"
    assert mur.serve(env=env).job(plant, cwd=project)["state"] == "done"
    later = mur.serve(env=env).job("cat .venv/lib/key tools/key .venv/bin/key", cwd=project)
    assert "CANARY" not in later["output"]
    assert hinted(later) == {"read": [f"{private}/key", f"{private}/bin/key"]}


def test_a_hint_names_the_grants_that_work_whatever_the_exit_code(backend, mur, user):
    user.write({"code/data/a b.csv": "1\n", "code/app/f": "", "code/out/old": "", "code/kept/secret": ""})
    mur.project, code = user.home / "code/app", user.home / "code"
    mur.repository({})
    mur.git("init", "-q", "--bare", "../remote.git")
    server = mur.serve()
    lines = {
        "git push ../remote.git HEAD:main": {"write": [f"{code}/remote.git"]},
        "cat '../data/a b.csv' 2>&-; true": {"read": [f"{code}/data/a b.csv"]},
        "cp f ~/code/out/new": {"write": [f"{code}/out"]},
        "# a comment\ncd .. && git clone -q app clone; true": {"write": [str(code)]},
        "(cd /usr); cd ../out && rm -f old 2>&-; true": {"write": [f"{code}/out"]},
        "echo 'cat ../data/*.csv; echo > ../out/made' > run.sh; bash run.sh": {
            "read": [f"{code}/data"],
            "write": [f"{code}/out"],
        },
    }
    for line, grants in lines.items():
        assert hinted(server.job(line, cwd=mur.project)) == grants, line
        again = server.job(line, cwd=mur.project, grants=grants)
        assert (again["state"], again.get("advice")) == ("done", None), line
    assert mur.git("-C", "../remote.git", "log", "--format=%s", "main") == "Start"
    assert "advice" not in server.job(
        "ls /usr/bin/env ./f ~/.cache /tmp/ 2>&-; ln -s /usr/bin/env e; cd ..; echo ../out", cwd=mur.project
    )
    for line in (
        "mkdir b; cd b && cp ../f ../g; cat ../data",
        "cat <<'END' > s\ncd /usr\nrm -f old\nEND\nsed -i /usr/d s",
    ):
        assert "advice" not in server.job(line, cwd=mur.project), line

    denying = mur.shell(filesystem={"deny": ["~/code/kept/secret"]})
    refused = server.job(
        "cat ../kept/secret", cwd=mur.project, agent=denying, grants={"read": [f"{code}/kept"]}
    )
    assert refused["state"] == "failed"
    assert "closes ~/code/kept/secret, whatever is granted" in refused["advice"]


def test_a_withheld_variable_that_a_job_names_is_hinted(mur):
    server = mur.serve(env={"ACME_TOKEN": "made-up", "ANTHROPIC_API_KEY": "made-up"})
    for line in ('echo "[$ACME_TOKEN]"', "echo set ACME_TOKEN first", "perl -e 'exit !$ENV{ACME_TOKEN}'"):
        assert hinted(server.job(line)) == {"env": ["ACME_TOKEN"]}
    for line in ("ACME_TOKEN=1; echo $ACME_TOKEN", "echo $ANTHROPIC_API_KEY $NOT_SET_AT_ALL"):
        assert "advice" not in server.job(line)


def test_a_hint_is_looked_for_in_any_text_under_an_ascii_locale(mur):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = mur.serve_process(program=PROGRAM, env=ascii_only).job("cat ../café")
    assert (job["exit_code"], job.get("error")) == (1, None)
