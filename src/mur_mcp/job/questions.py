"""Asking the caller for input."""

import math

from mur_mcp.job.seam import Question
from mur_mcp.job.session import Session


async def request_input(session: Session, prompt: str) -> str:
    timeout, clock = session.capsule.manifest.lifecycle.input_timeout_secs, session.machine.clock
    with clock.until(clock.now() + (timeout or math.inf)):
        return (await session.host.ask(Question("input", prompt[:100_000]))).text
    return f"Nobody answered within {timeout:g}s; go on without an answer."
