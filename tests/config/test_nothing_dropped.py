"""A setting applies, or is refused or warned of at dispatch and in doctor."""

import pytest

from mur_mcp.config.capabilities import Resources
from mur_mcp.config.catalog import Catalog
from mur_mcp.config.home import Home
from mur_mcp.config.units import parse_duration

ONE = [{"description": "true"}]
BASH = {"name": "mine", "version": "1", "capabilities": {"shell": {"allow": ["bash"]}}}
READ_ONLY = {"capabilities": {"filesystem": {"read_only": True}}}


@pytest.mark.parametrize("name", ["config.yml", "Config.yaml", "config.yaml.txt"])
def test_a_misnamed_config_refuses_work(server, mur, name):
    assert server.job("true", cwd=mur.project)["state"] == "done"
    mur.write(name, "roots: [/nonexistent]")
    refusal = server.error("parallel_jobs", jobs=ONE, cwd=str(mur.project))
    assert f"{name}: is not read" in refusal
    assert str(mur.home / "config.yaml") in refusal
    assert f"{name}: is not read" in mur.cli("doctor", code=1)


@pytest.mark.parametrize(
    ("path", "name", "cause"),
    [
        ("mine/murmur.yml", "mine", "murmur.yml: is not read"),
        ("mine/Murmur.yaml", "mine", "Murmur.yaml: is not read"),
        ("shell/murmur.yml", "shell", "murmur.yml: is not read"),
        ("my capsule/murmur.yaml", "my capsule", "'my capsule' is not named with letters"),
        ("mine.yaml", "mine", "mine.yaml is not read"),
        ("mine/capsule.yaml", "mine", "capsule.yaml is not read"),
    ],
)
def test_a_misplaced_capsule_says_why(server, mur, path, name, cause):
    mur.write(f"capsules/{path}", BASH)
    assert cause in server.error("parallel_jobs", jobs=ONE, agent=name)
    assert cause in mur.cli("doctor", code=int(name == "shell"))
    assert server.job("true", agent="offline")["state"] == "done"


def test_a_key_one_indent_too_high_is_told_its_place(server, mur):
    server.fleet(mur.fleet(members=["shell"], done_when="command:false"), goal="true")
    assert "unknown key 'done_when' — move it under `loop`" in " ".join(server.handle["warnings"])


def test_a_misspelt_override_refuses_the_capsule_that_it_was_meant_for(server, mur):
    mur.configure(capsules={"Shell": READ_ONLY})
    assert "seems meant for 'shell'" in server.error("parallel_jobs", jobs=ONE)
    assert server.job("true", agent="offline")["state"] == "done"
    assert "'capsules.Shell' applies to nothing" in " ".join(server.handle["warnings"])
    assert "'capsules.Shell' applies to nothing" in mur.cli("doctor", code=1)


@pytest.mark.needs("files")
@pytest.mark.parametrize(
    "settings",
    [
        {"capsules": {"mine": READ_ONLY}},
        {"capsules": {"mine": {"capabilities.filesystem.read_only": True}}},
        {"capsules.mine.capabilities.filesystem.read_only": True},
    ],
)
def test_an_override_restricts_the_users_own_capsule(server, mur, settings):
    mine = mur.shell("mine")
    assert server.job("touch a", agent=mine, cwd=mur.project)["state"] == "done"
    mur.configure(**settings)
    assert server.job("touch b", agent=mine, cwd=mur.project)["state"] == "failed"


@pytest.mark.parametrize("key", ["capabilities.resources", "capabilities.resources.max_open_files"])
def test_only_a_value_that_says_so_discards_a_setting(server, mur, key):
    mur.configure(capsules={"shell": {key: None}})
    assert int(server.job("ulimit -n")["output"]) > 1024
    mur.configure(capsules={"shell": {key: {"replace": None}}})
    assert server.job("ulimit -n")["output"] == "1024\n"


STRICT = {
    "name": "strict",
    "version": "1",
    "capabilities": {
        "shell": {"allow": ["bash"], "strip_env": ["A*"]},
        "filesystem": {"workdir_exec": False, "read_only": True, "scope": "src", "deny": ["/a"]},
    },
    "entitlements": {
        "tools": [{"pattern": "git_push", "policy": "deny"}, {"pattern": "git_log", "policy": "allow"}]
    },
}


def overridden(mur, override):
    mur.write("capsules/strict/murmur.yaml", STRICT)
    mur.write("config.yaml", f"capsules:\n  strict: {override}")
    return Catalog(Home(mur.home)).capsule("strict")


@pytest.mark.parametrize(
    "override",
    [
        "{capabilities: , entitlements: , inference: }",
        "{capabilities: {filesystem: , shell: }, entitlements: {tools: }}",
        "{capabilities.filesystem: {workdir_exec: , read_only: , scope: , deny: }}",
        "{capabilities.filesystem: {read_only: [], scope: '', deny: []}, entitlements.tools: []}",
    ],
)
def test_an_empty_key_in_an_override_changes_nothing(mur, override):
    assert overridden(mur, override) == overridden(mur, "{}")


def test_restrictions_add_up(mur):
    files = "capabilities.filesystem: {deny: [/b], read_only: [docs]}, capabilities.filesystem.deny: [/c]"
    grants = overridden(mur, f"{{{files}, capabilities.shell.strip_env: [B*]}}").manifest.capabilities
    assert grants.filesystem.deny == ("/a", "/b", "/c")
    assert grants.filesystem.read_only == (".", "docs")
    assert grants.shell.strip_env == ("A*", "B*")


def test_a_restriction_is_lifted_by_a_value_that_says_so(mur):
    lifted = "{workdir_exec: true, read_only: false, scope: {replace: null}, deny: {replace: [/b]}}"
    files = overridden(mur, f"{{capabilities.filesystem: {lifted}}}").manifest.capabilities.filesystem
    assert (files.workdir_exec, files.read_only, files.scope, files.deny) == (True, (), None, ("/b",))


@pytest.mark.parametrize(
    ("rules", "push", "log"),
    [
        ("[{pattern: bash, policy: ask}]", "deny", "allow"),
        ("[{pattern: 'git_*', policy: allow}]", "deny", "allow"),
        ("[{pattern: '*', policy: ask}]", "deny", "ask"),
        ("[{pattern: git_push, policy: allow}]", "allow", "allow"),
        ("{replace: [{pattern: '*', policy: ask}]}", "ask", "ask"),
    ],
)
def test_a_tool_rule_is_loosened_only_by_name(mur, rules, push, log):
    capsule = overridden(mur, f"{{entitlements.tools: {rules}}}")
    assert (capsule.policy("git_push"), capsule.policy("git_log")) == (push, log)


def test_the_remedy_for_an_overridden_limit_changes_the_override(server, mur):
    mur.configure(**{"capsules.mine.limits.deadline": "0.2s"})
    job = server.job("sleep 600", agent=mur.shell("mine"))
    assert "mur-mcp limits mine --deadline" in job["settlement"]
    assert mur.cli("limits", "mine", "--deadline", "1h", "--json")["deadline"]["value"] == 3600


def test_an_override_keeps_the_rest_of_a_profile(mur):
    mur.write("agents/p/profile.yaml", {"name": "p", "limits": {"stuck": "1m"}})
    mur.configure(capsules={"p": {"limits": {"deadline": "2m"}}})
    limits = mur.cli("limits", "p", "--json")
    assert (limits["stuck"]["value"], limits["deadline"]["value"]) == (60, 120)


@pytest.mark.parametrize("done_when", ["Command: false", "cmd: false", "COMMAND : false", "Marker:NEVER"])
def test_a_condition_is_checked_however_it_is_spelt(server, mur, done_when):
    fleet = mur.fleet(members=["shell"], goal="true", loop={"done_when": done_when})
    status = server.fleet(fleet, stuck="0.1s")
    assert (status["state"], status["stop_reason"]) == ("stopped", "stuck")


@pytest.mark.parametrize(
    ("done_when", "cause"),
    [("the tests pass", "needs a router"), ("comand: false", "did you mean 'command:'")],
)
def test_a_condition_that_nothing_can_check_is_refused(server, mur, done_when, cause):
    fleet = mur.fleet(members=["shell"], goal="true", loop={"done_when": done_when})
    assert cause in server.error("fleet_run", fleet=fleet)
    assert cause in mur.cli("doctor")


def test_sizes_and_durations_as_people_type_them():
    sizes = {"4G": 4 << 30, "512M": 512 << 20, "2Gi": 2 << 30, "64 k": 64 << 10, "4GB": 4 * 10**9}
    assert {text: Resources(memory_bytes=text).memory_bytes for text in sizes} == sizes
    durations = {
        "30min": 1800,
        "2 hours": 7200,
        "1hr 30mins": 5400,
        "90 sec": 90,
        "500ms": 0.5,
        "1h30m": 5400,
    }
    assert {text: parse_duration(text) for text in durations} == durations
    for unclear in ("1mo", "2 weeks ago", "1,5h"):
        with pytest.raises(ValueError, match="is not a duration"):
            parse_duration(unclear)


@pytest.mark.parametrize(
    "text",
    [
        "x: !!bool foo",
        "x: !!timestamp foo",
        "x: !!int ''",
        "runtime: tool\ninput_schema: {properties: {a: {default: !!binary gA==}}}",
        'runtime: tool\ninput_schema: {description: "\\ud800"}',
    ],
)
def test_one_bad_capsule_spoils_no_list(server, mur, text):
    mur.write("capsules/bad/murmur.yaml", f"name: bad\nversion: '1'\n{text}")
    names = [tool.name for tool in server.portal.call(server.client.list_tools).tools]
    assert "capsule_shell" in names
    assert "capsule_bad" not in names
    assert "cannot_start: error[E-MAN-00" in mur.cli("catalog", "bad")


def test_keys_of_mur_itself_are_quiet_and_a_slip_in_models_is_not(server, mur, model):
    model.install(mur, max_token=5)
    mur.configure(embedding={"provider": "ollama"}, llm={"provider": "anthropic"})
    server.start("go", agent=mur.agent())
    unknown = [line for line in server.handle["warnings"] if "W-SEC-019" in line]
    assert len(unknown) == 1
    assert "did you mean 'max_tokens'" in unknown[0]
