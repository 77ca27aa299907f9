"""What a listening client is told."""

import anyio
from mcp.server.subscriptions import ResourcesListChanged, ResourceUpdated, ToolsListChanged

from tests.support.mur import Gate


def listening(mur, server, **wanted):
    subscription = mur.stack.enter_context(
        mur.portal.wrap_async_context_manager(server.client.listen(**wanted))
    )

    async def next_event():
        with anyio.fail_after(20):
            return await anext(subscription)

    return lambda: mur.portal.call(next_event)


def test_a_new_capsule_changes_the_tools(server, mur):
    next_event = listening(mur, server, tools_list_changed=True)
    mur.shell("added")
    assert next_event() == ToolsListChanged()


def test_another_processs_run_changes_the_resources(server, mur):
    next_event = listening(mur, server, resources_list_changed=True)
    mur.cli("run", "shell", "--task", "true")
    assert next_event() == ResourcesListChanged()


def test_new_output_updates_its_resource(server, mur):
    gate = Gate(mur.project)
    uri = f"mur://runs/{server.start(f'{gate.command}; echo news', cwd=mur.project)}/jobs/0/output"
    with gate.reached():
        next_event = listening(mur, server, resource_subscriptions=[uri])
    assert next_event() == ResourceUpdated(uri=uri)
    assert server.portal.call(server.client.read_resource, uri).contents[0].text == "news\n"
