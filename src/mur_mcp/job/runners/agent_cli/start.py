"""What either transport needs to start a CLI."""

from dataclasses import dataclass

from mur_mcp.agent_clis.protocol import Launch


@dataclass(frozen=True)
class Start:
    """A Launch, made into a process and its first words."""

    launch: Launch
    argv: list[str]
    env: dict[str, str]
    # The ACP session mode to choose.
    mode: str | None
    prompt: str
