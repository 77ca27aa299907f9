"""The commands, by name."""

import sys
from io import TextIOWrapper
from typing import Annotated, cast

import typer

from mur_mcp.cli import changes, clients, grants, inspecting, limits, output, setting_up, starting, ui, watch
from mur_mcp.cli.common import Capsules, tell
from mur_mcp.config.home import Home
from mur_mcp.config.server_log import start_logging
from mur_mcp.errors import DISK_ERRORS, MurError, storage_error
from mur_mcp.version import __version__

_REFUSED = 2


app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _default(
    context: typer.Context,
    capsules: Capsules = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run commands, WebAssembly components, agents and fleets in the background, under limits."""
    if version:
        print(f"mur-mcp {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        clients.serve(capsules=capsules)
    elif capsules:
        raise MurError("E-ARG-001", "--capsules belongs to the command", "put it after the command's name")


def demo() -> None:
    """Show a workflow, an isolated change and limits, through a real MCP client. Needs no model."""
    from mur_mcp.cli.demo import demonstrate

    demonstrate()


_STARTING = (clients.serve, demo, starting.run, starting.jobs)
_LOOKING = (inspecting.status, output.output, watch.watch, ui.ui)
_ACTING = (inspecting.cancel, starting.resume, inspecting.approve, inspecting.deny)
_CHANGING = (changes.apply, changes.undo, changes.discard)
_SETTING_UP = (setting_up.catalog, setting_up.install, clients.config, setting_up.doctor)
for command in (
    *_STARTING,
    *_LOOKING,
    *_ACTING,
    *_CHANGING,
    limits.limits_of("fleets", "capsules"),
    *_SETTING_UP,
    changes.gc,
):
    app.command()(command)

_fleet, _agent, _perm, _trace = (typer.Typer(no_args_is_help=True) for _ in range(4))
app.add_typer(_fleet, name="fleet", help="Run, watch and bound fleets.")
_fleet.command("run")(starting.fleet_run)
_fleet.command("status")(inspecting.fleet_status)
_fleet.command("stop")(inspecting.fleet_stop)
_fleet.command("limits")(limits.limits_of("fleets"))

app.add_typer(_agent, name="agent", help="An agent's limits and tool policy.")
_agent.command("limits")(limits.limits_of("capsules"))
_agent.add_typer(_perm, name="perm", help="An agent's tool policy.")
for policy in ("allow", "ask", "deny"):
    _perm.command(f"tool-{policy}")(limits.policy_setter(policy))

_grants = typer.Typer(callback=grants.list_grants, invoke_without_command=True)
app.add_typer(_grants, name="grants")
_grants.command()(grants.revoke)

app.add_typer(_trace, name="trace", help="A job's events.")
_trace.command("show")(output.trace_show)


def run() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    start_logging(Home.from_environment())
    try:
        app(prog_name="mur-mcp")
    except MurError as error:
        tell(str(error))
        sys.exit(_REFUSED)
    except (OSError, UnicodeError) as error:
        on_disk = isinstance(error, OSError) and error.errno in DISK_ERRORS
        tell(str(storage_error(error) if on_disk else MurError("E-ARG-001", str(error), "check that file")))
        sys.exit(_REFUSED)
