"""`transport: process`: the task goes in, and the CLI's own events come out."""

from mur_mcp.agent_clis import NATIVE
from mur_mcp.agent_clis.events import Ended, JsonLines
from mur_mcp.job.runners.agent_cli.progress import Progress
from mur_mcp.job.runners.agent_cli.start import Start
from mur_mcp.job.session import Session
from mur_mcp.process.process import Exit
from mur_mcp.records.logs import OutputLog


async def drive(
    session: Session, start: Start, progress: Progress, errors: OutputLog
) -> tuple[Ended | None, Exit | None]:
    cli = NATIVE[start.launch.model.provider]
    transcript = cli.transcript(start.launch, progress.take)
    lines = JsonLines(transcript.take)
    # The task goes by stdin, where it cannot read as an option.
    stdin = cli.stdin(start.launch, start.prompt).encode()
    process = await session.sandbox.spawn(start.argv, stdin=stdin, split_stderr=True, env=start.env)
    try:
        status = await process.pump(lines.feed, errors.write)
    finally:
        lines.feed(b"\n")
        transcript.catch_up()
    return transcript.ending(errors.tail(4096)), status
