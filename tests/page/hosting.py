"""A host of MCP Apps in a tab, built on the official bridge, before a real server and client."""

import subprocess
from pathlib import Path


class Host:
    def __init__(self, page, server):
        self.page, self.server, self.app = page, server, page.frame_locator("iframe")
        script = subprocess.check_output(
            ["esbuild", "--bundle", Path(__file__).with_name("host.js")], text=True
        )
        page.expose_function("callTool", self.call_tool)
        page.add_script_tag(content=script)

    def call_tool(self, name, arguments):
        return self.server.raw(name, arguments).model_dump(mode="json", by_alias=True, exclude_none=True)

    def show(self, name, **arguments):
        """As when the model calls the tool."""
        client, portal = self.server.client, self.server.portal
        (tool,) = (tool for tool in portal.call(client.list_tools).tools if tool.name == name)
        (document,) = portal.call(client.read_resource, tool.meta["ui"]["resourceUri"]).contents
        self._shown = [document.text, arguments, self.call_tool(name, arguments)]
        self.reload()

    def reload(self):
        self.page.evaluate(
            "async (shown) => { await window.bridge?.close(); await showApp(...shown) }", self._shown
        )
