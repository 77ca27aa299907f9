"""A variable passes whole or is withheld whole, and the user's own set-up holds."""

import json
import sys

HARMLESS = {
    "CFLAGS": "-O2 -DMAX_TOKENS=8 -DUSE_TOKEN=1 -I/nix/store/0c7a9xk2m4qz81vbn5hw3ydr6fgsj0lp-zlib/include",
    "CMAKE_ARGS": "-DENABLE_AUTH=ON -DWITH_AUTH=pam -DKEY_SIZE=2048",
    "NODE_ENV": "test",
    "DATABASE_URL": "postgres://localhost/dev",
    "TEST_DATABASE_URL": "postgresql://postgres@localhost:5432/test",
    "VIRTUAL_ENV": "/opt/envs/project-Xk29fLq0-py3.12",
    "CONDA_PREFIX": "/opt/conda",
    "GOFLAGS": "-mod=mod -tags=integration,authentication",
    "UV_INDEX_URL": "https://mirror.example/artifactory/api/pypi/python-remote-repository/simple",
    "TOKENIZERS_PARALLELISM": "false",
    "AWS_REGION": "eu-west-1",
    "DJANGO_SETTINGS_MODULE": "mysite.settings.ContinuousIntegrationSettings",
    "MY_FEATURE": "on",
}
WITHHELD = {
    "CXXFLAGS": '-O2 -DAPI_KEY="hunter2"',
    "GONOSUMDB": "-ldflags=-X=main.t=ghp_" + "a1B2" * 9,
    "PIP_INDEX_URL": "https://dl.example/k3Jx9Qw7Lm2Zp5Rt/team/python/simple",
    "CONDA_CHANNELS": "https://conda.example/t/ab-12cd34ef/team",
    "REDIS_URL": "redis://:hunter2@localhost",
    "DSN": "host=localhost password=hunter2",
    "SBT_OPTS": "-Xmx1g -Dhttps.proxyPassword=hunter2",
    "ACME": "9f86d081884c7d659a2feaa0c55ad015",
    "DEPLOYER": "AKIA" + "ABCDEFGH" * 2,
    "MYSQL_PWD": "hunter2",
    "GH_TOKEN": "x",
    "SSH_AUTH_SOCK": "/run/agent",
}
SHOW = f'{sys.executable} -ISc \'import json, os; json.dump(dict(os.environ), open("env", "w"))\''


def test_a_variable_passes_whole_or_not_at_all(mur):
    server = mur.serve(env=HARMLESS | WITHHELD)

    def seen(**options):
        assert server.job(SHOW, cwd=mur.project, **options)["state"] == "done"
        return json.loads((mur.project / "env").read_text())

    env = seen()
    assert {name: env[name] for name in HARMLESS | WITHHELD if name in env} == HARMLESS
    assert seen(agent=mur.shell(env={"allow": list(WITHHELD)})).items() >= WITHHELD.items()
