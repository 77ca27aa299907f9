"""Reading an agent's system prompt."""

from pathlib import Path

from mur_mcp.config.capsule import Capsule
from mur_mcp.config.manifest import Inference
from mur_mcp.errors import MurError, quoted

MAX_PROMPT_BYTES = 1 << 20


def system_prompt(capsule: Capsule, inference: Inference) -> str:
    if name := inference.system_prompt_artifact:
        file = next((artifact.payload for artifact in capsule.artifacts if artifact.entry.name == name), None)
        if file is None:
            what = f"system_prompt_artifact {quoted(name)} is not among `artifacts`"
            raise MurError("E-RUN-009", what, f"declare it in {capsule.file}", capsule.file.name)
    elif inference.system_prompt_file:
        file = capsule.file.parent / inference.system_prompt_file
    else:
        return inference.system_prompt or ""
    return read_prompt(file)


def read_prompt(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_PROMPT_BYTES or not file.is_file():
            raise MurError("E-RUN-009", f"{file} is not a text file of at most 1 MiB")
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise MurError("E-RUN-009", f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise MurError("E-RUN-009", f"{file} is not UTF-8 text", "save it as UTF-8") from None
