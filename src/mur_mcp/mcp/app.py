"""The MCP server: it routes requests to the supervisor."""

import logging
from collections.abc import Iterable
from typing import Any

from mcp.server import MCPServer
from mcp.server.lowlevel.helper_types import ReadResourceContents
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, Resource, ResourceTemplate, Tool

from mur_mcp.errors import MurError, nearest, quoted, storage_error
from mur_mcp.mcp import arguments as argument_models
from mur_mcp.mcp import capsule_tools, resources
from mur_mcp.mcp.call import Call, failure
from mur_mcp.mcp.notifications import ChangeWatcher
from mur_mcp.mcp.page_app import APP_URI, PageApp
from mur_mcp.mcp.tasks import Tasks
from mur_mcp.mcp.tools import CORE_TOOLS, INSTRUCTIONS, Result
from mur_mcp.runs.supervisor import Supervisor
from mur_mcp.version import __version__

log = logging.getLogger(__name__)


class MurServer(MCPServer[Any]):
    """The tools and resources of one supervisor."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._dismissed: set[str] = set()
        tasks, watcher = Tasks(supervisor, self._dismissed), ChangeWatcher(supervisor)
        self._page = PageApp(supervisor)
        super().__init__(
            "mur-mcp",
            version=__version__,
            instructions=INSTRUCTIONS,
            extensions=[self._page, tasks],
            log_level=None,
            subscriptions=watcher.bus,
            middleware=[watcher, self._page.offer_tool],
        )

    async def list_tools(self) -> list[Tool]:
        return [
            *(tool.listed for tool in CORE_TOOLS.values()),
            *capsule_tools.listed(self.supervisor.catalog()),
        ]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> Result:
        assert context
        try:
            return await self._call(Call(self.supervisor, context, self._dismissed), name, arguments)
        except MurError as error:
            return failure(error)
        except OSError as error:
            return failure(storage_error(error))
        except Exception as error:
            log.exception("%s failed", quoted(name))
            return failure(MurError("E-RUN-099", quoted(error, 300)))

    async def _call(self, call: Call, name: str, arguments: dict[str, Any]) -> Result:
        if tool := CORE_TOOLS.get(name):
            return await tool.run(call, argument_models.parse(tool.arguments, arguments))
        catalog = self.supervisor.catalog()
        entries = capsule_tools.entries(catalog)
        if name not in entries:
            raise MurError(
                "E-ARG-002", f"no tool named {quoted(name)}", nearest(name, [*CORE_TOOLS, *entries])
            )
        return await capsule_tools.run(call, catalog, entries[name], arguments)

    async def list_resources(self) -> list[Resource]:
        try:
            return await resources.listed(self.supervisor)
        except MurError as error:
            raise MCPError(INTERNAL_ERROR, str(error)) from None

    async def list_resource_templates(self) -> list[ResourceTemplate]:
        return resources.TEMPLATES

    async def read_resource(
        self, uri: Any, context: Context[Any, Any] | None = None
    ) -> Iterable[ReadResourceContents]:
        if str(uri) == APP_URI:
            return [self._page.document()]
        try:
            return [await resources.read(self.supervisor, str(uri))]
        except MurError as error:
            raise MCPError(INVALID_PARAMS, str(error), {"uri": str(uri)[:300]}) from None
