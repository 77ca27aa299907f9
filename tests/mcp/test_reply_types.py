"""Each structured reply has the fields and the types that its view declares."""

from typing import get_args, get_origin, get_type_hints, is_typeddict

from mur_mcp.runs.replies import types


def check(value, kind):
    if is_typeddict(kind):
        fields = get_type_hints(kind)
        assert kind.__required_keys__ <= value.keys() <= fields.keys(), (kind, value)
        for name, each in value.items():
            check(each, fields[name])
    elif get_origin(kind) in (list, dict):
        assert type(value) is get_origin(kind)
        for each in value.values() if isinstance(value, dict) else value:
            check(each, get_args(kind)[-1])
    else:
        assert isinstance(value, int | float if kind is float else kind), (kind, value)


def test_replies_are_as_declared(server, mur):
    tasks = [
        "echo x > new",
        "echo 'a.c:1:1: error: no'; exit 1",
        {"description": "sleep 600", "name": "slow"},
    ]
    run_id = server.start(*tasks, cwd=mur.repository({"f": ""}), isolation="copy")
    check(server.handle, types.Handle)
    check(server.status(run_id, until="failure", wait_seconds=45), types.Status)
    server.output(run_id, job=0, grep="never", wait_seconds=45)
    check(server.call("mur_job_cancel", run_id=run_id), types.Status)
    check(server.call("mur_job_status"), types.RecentRuns)
    check(server.call("mur_job_output", run_id=run_id, job=1), types.LogPage)
    check(server.call("mur_job_apply", run_id=run_id, job=0), types.AppliedChanges)
    check(server.call("mur_catalog"), types.CatalogListing)
