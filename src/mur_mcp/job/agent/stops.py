"""The stops that only an agent meets, each with the remedy for the place that set its bound."""

from mur_mcp.job.seam import TRUNCATION_MARK, Stop
from mur_mcp.job.session import Session


def _manifest_key(session: Session, key: str) -> str:
    capsule = session.capsule
    if capsule.origin == "bundled":
        return f"capsules.{capsule.name}.inference.{key} in config.yaml"
    return f"inference.{key} in {capsule.file}"


def interrupted(
    session: Session, variable: str | None, seconds: float | None, provider_error: str = ""
) -> Stop:
    """Marks the job's output as cut. `variable` names the silence bound that bit, if one did."""
    session.output.write_text(f"\n{TRUNCATION_MARK}" if session.output.total else TRUNCATION_MARK)
    resume = f"continue it: {session.spec.resume_with}"
    if provider_error:
        return Stop("stream_interrupted", f"the provider {provider_error} in mid-reply; {resume}")
    if variable is None or seconds is None:
        remedy = f"the connection closed early, within MUR_LLM_IDLE_TIMEOUT_SECS; {resume}"
        return Stop("stream_interrupted", remedy)
    key = variable.removeprefix("MUR_LLM_").lower()
    remedy = f"raise it: {variable}=<{seconds * 2:g}>"
    if getattr(session.capsule.manifest.inference, key) is not None:
        remedy = f"raise {_manifest_key(session, key)}, which overrides {variable}"
    return Stop("stream_interrupted", f"{remedy}, or {resume}")


def out_of_tokens(session: Session) -> Stop:
    inference = session.capsule.manifest.inference
    declared = inference and (inference.max_tokens or inference.model) and session.capsule.origin != "profile"
    place = _manifest_key(session, "max_tokens") if declared else "the model's max_tokens in models.yaml"
    return Stop("max_tokens", f"raise {place}, or continue it: {session.spec.resume_with}")


def out_of_turns(session: Session) -> Stop:
    return Stop(
        "max_turns",
        f"raise {_manifest_key(session, 'max_turns')}, or continue it: {session.spec.resume_with}",
    )


def out_of_context(session: Session) -> Stop:
    return Stop(
        "max_tokens",
        f"the reply filled the model's context; use a larger one, or continue it: {session.spec.resume_with}",
    )


def no_answer(session: Session, what: str) -> Stop:
    return Stop(
        "no_answer", f"twice the model {what}; use another, or continue it: {session.spec.resume_with}"
    )
