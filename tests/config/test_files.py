"""Files as people save them, and editing them from the command line."""

import codecs
import time

import pytest

MANIFEST = """\
name: c
version: 1.0
description: Café
limits:
  deadline: 1h30m
  stuck: off
capabilities:
  shell:
    allow: [bash]
  resources:
    cgroup_pids_max: "256"
    cgroup_memory_bytes: 256MiB
"""
FILES = {
    "capsules/c/murmur.yaml": MANIFEST,
    "config.yaml": (
        "# é\nlimits:\n  cost_usd: '2.5'\n  stuck: off\ndefault_model: "
        "m\nparallel_jobs:\n  targets: [c, p]\nhost:\n  allow_no_cgroup: yes\n"
    ),
    "models.yaml": (
        "schema_version: 1\nmodels:\n  m:\n    provider: Ollama\n    model: 3.10\n    max_tokens: '256'\n"
    ),
    "agents/p/profile.yaml": "name: p\nversion: 1.0\ndescription: Café\nlimits:\n  deadline: 90\n",
    "fleets/f/fleet.yaml": "name: f\ngoal: Café\nmembers: [c]\nloop:\n  deadline: 1h30m\n",
}
SAVERS = [
    lambda text: codecs.BOM_UTF8 + text.encode(),
    lambda text: text.replace("\n", "\r\n").encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
]
BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


def test_every_file_reads_the_same_however_it_was_saved(server, mur):
    paths = {mur.write(name, text): text for name, text in FILES.items()}

    def entries():
        return [server.call("mur_catalog", name=name) for name in "cpf"]

    capsule, profile, fleet = plain = entries()
    assert capsule["capsules"][0]["limits"] == {
        "deadline": "1h30m (agent)",
        "stuck": "off (agent)",
        "cost_usd": "does not apply",
    }
    assert capsule["capsules"][0]["resources"]["cgroup_memory_bytes"] == 256 << 20
    assert profile["capsules"][0]["model"] == "3.10"
    assert fleet["fleets"][0]["goal"] == "Café"
    for save in SAVERS:
        for path, text in paths.items():
            path.write_bytes(save(text))
        assert entries() == plain


def test_a_broken_file_disables_that_entry_alone_and_says_why(server, mur):
    for text, expected in [
        (MANIFEST + "name: d\n", "E-MAN-002]: murmur.yaml: line 13: duplicate key 'name'"),
        (MANIFEST.replace("  stuck", "\tstuck"), "murmur.yaml: line 6: a tab"),
        (MANIFEST.replace("version: ", "version:\xa0"), "line 2: a no-break space"),
        (BOMB, "once aliases are expanded"),
        ("a: &a [*a]", "once aliases are expanded"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("#" * 300_000, "too large"),
        ("a: !!python/object/apply:os.getpid []", "E-MAN-002"),
        ("version: 1", "missing required field 'name'"),
        (MANIFEST.replace("cgroup_pids_max", "cgroup_pid_max"), "did you mean 'cgroup_pids_max'"),
        (MANIFEST.replace("deadline", "dedline"), "did you mean 'deadline'"),
        (MANIFEST.replace("256MiB", "1,5 GiB"), "is not a size"),
        (MANIFEST + "  filesystem: {scope: ../up}", "E-CAP-002"),
        (MANIFEST + "  network: {allow: ['http://a/b']}", "E-CAP-001"),
        (
            MANIFEST + "  limits: {memory_bytes: 0}",
            (
                "error[E-MAN-003]: murmur.yaml: invalid capability config for "
                "'capabilities.limits.memory_bytes': must be greater than zero"
            ),
        ),
    ]:
        mur.write("capsules/c/murmur.yaml", text)
        started = time.monotonic()
        assert expected in server.error("parallel_jobs", jobs=[{"description": "true"}], agent="c")
        assert time.monotonic() - started < 2
        listed = {entry["name"]: entry for entry in server.call("mur_catalog")["capsules"]}
        assert expected in listed["c"]["cannot_start"]
        assert "cannot_start" not in listed["shell"]


def test_unknown_and_unimplemented_keys_warn(server, mur):
    server.job(
        "true", agent=mur.capsule("c", capabilities={"shell": {"allow": ["bash"]}, "netwrk": {}}, exports={})
    )
    warnings = " ".join(server.handle["warnings"])
    assert "W-SEC-019" in warnings
    assert "did you mean 'network'" in warnings
    assert "'exports' is not implemented" in warnings


def test_the_first_name_wins_and_the_current_folder_is_never_read(mur):
    for folder, name in [
        ("extra", "shell"),
        ("extra", "both"),
        ("capsules", "both"),
        ("here/capsules", "planted"),
    ]:
        mur.write(f"{folder}/{name}/murmur.yaml", MANIFEST.replace("Café", folder))
    listing = mur.popen("catalog", "--capsules", mur.home / "extra", cwd=mur.home / "here").communicate()[0]
    assert "shell (command) extra" in listing
    assert "both (command) capsules" in listing
    assert "planted" not in listing


def test_limits_are_edited_in_place_keeping_comments_and_order(mur):
    text = (
        "# my fleet\nname: f\nmembers:\n  - shell  # the worker\nloop:\n  budget_usd: "
        "3\n  max_iterations: 8\ngoal: g\n"
    )
    file = mur.write("fleets/f/fleet.yaml", text)
    mur.cli("limits", "--global", "--stuck", "5m")
    assert mur.cli("limits", "f", "--json") == {
        "deadline": {"value": 3600, "source": "default"},
        "stuck": {"value": 300, "source": "global"},
        "cost_usd": {"value": 3, "source": "fleet", "note": "does not apply"},
        "stale": [f"stale: loop.max_iterations: 8 in {file} — IGNORED — use limits.deadline or limits.stuck"],
    }
    assert mur.serve_process().log.read_text().count("stale: loop.max_iterations") == 1
    assert "does not apply" in mur.cli("fleet", "limits", "f", "--deadline", "4h", "--stuck", "off")
    edited = text.replace("  budget_usd: 3\n", "") + "limits:\n  cost_usd: 3\n  deadline: 4h\n  stuck: off\n"
    assert file.read_text() == edited
    assert "not a duration" in mur.cli("limits", "f", "--deadline", "later", code=2)
    assert file.read_text() == edited
    assert mur.cli("limits", "f", "--unset", "stuck", "--json")["stuck"]["source"] == "global"
    assert mur.cli("agent", "limits", "shell", "--deadline", "90s", "--json")["deadline"] == {
        "value": 90,
        "source": "agent",
    }


@pytest.mark.parametrize("save", SAVERS)
def test_editing_keeps_a_files_meaning_however_it_was_saved(mur, save):
    (file := mur.write("capsules/c/murmur.yaml", "")).write_bytes(save(MANIFEST))
    mur.cli("limits", "c", "--cost-usd", "2")
    assert file.read_text() == MANIFEST.replace("off\n", "off\n  cost_usd: 2.0\n")
