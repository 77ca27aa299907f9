"""Agent capsules: the loop, its tools and its conversation."""

from mur_mcp.session.agent.loop import run_loop
from mur_mcp.session.runners.agent_cli import run_agent_cli
from mur_mcp.session.session import Session
from mur_mcp.session.settlement import Settlement


async def run_agent(session: Session, task: str, message: str | None) -> Settlement:
    if program := session.capsule.agent_cli:
        return await run_agent_cli(session, program, task, message)
    return await run_loop(session, task, message)
