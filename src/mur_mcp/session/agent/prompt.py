"""An agent's system prompt."""

from mur_mcp.config.catalog import read_prompt
from mur_mcp.session.session import Session

_DEFAULT = (
    "You are working unattended on a task that was handed to you. "
    "Use the tools to do it, with paths relative "
    "to your working folder. Your last message is the result: say what you did and what is left."
)


def system_prompt(session: Session) -> str:
    """The capsule's own prompt, then its skills."""
    capsule = session.capsule
    inference = capsule.manifest.inference
    parts = [capsule.system_prompt or _DEFAULT]
    for skill in capsule.artifacts:
        if skill.role != "skill" or (inference and skill.entry.name == inference.system_prompt_artifact):
            continue
        parts.append(f"# Skill: {skill.name}\n{read_prompt(skill.payload)}")
    return "\n\n".join(parts)
