"""Starting a CLI on a task or on its saved session, and settling the job by how it ended."""

import os
from dataclasses import replace

from mur_mcp.agent_clis import CLIS, NATIVE
from mur_mcp.agent_clis.events import Ended
from mur_mcp.agent_clis.protocol import Launch
from mur_mcp.agent_clis.state_folder import StateFolder
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.errors import MurError, quoted
from mur_mcp.job import cli_home
from mur_mcp.job.agent.prompt import system_prompt
from mur_mcp.job.agent.stops import interrupted, out_of_turns
from mur_mcp.job.commands import advice_on
from mur_mcp.job.runners.agent_cli import native
from mur_mcp.job.runners.agent_cli.furnishing import furnished
from mur_mcp.job.runners.agent_cli.policy import restricted_kinds
from mur_mcp.job.runners.agent_cli.progress import Progress
from mur_mcp.job.runners.agent_cli.start import Start
from mur_mcp.job.seam import Settlement, Stop, Stopped, Warned
from mur_mcp.job.session import Session
from mur_mcp.process.process import Exit
from mur_mcp.records.logs import OutputLog

_CONTINUE = "Continue from where you stopped."


async def run_agent_cli(session: Session, task: str, message: str | None) -> Settlement:
    try:
        return await _resume_or_begin(session, task, message)
    except Stopped as stopped:
        return Settlement.stopped(stopped.stop, session.totals.turns)


async def _resume_or_begin(session: Session, task: str, message: str | None) -> Settlement:
    model = cli_home.cli_of(session.capsule)
    assert model
    progress = Progress(session, model)
    launch = await _launch(session, model, progress.saved_session)
    with OutputLog(session.folder.logs / "agent-cli.log") as errors:
        if launch.resume:
            ended, status = await _run(session, launch, message or _CONTINUE, progress, errors)
            if ended.verdict != "no_session":
                return _settle(session, model, ended, status, errors)
            session.host.emit(
                Warned(f"{model.command} could not reopen its session, so it began the task anew")
            )
            errors.clear()
        whole_task = "\n\n".join(filter(None, (task, message)))
        ended, status = await _run(session, replace(launch, resume=None), whole_task, progress, errors)
        return _settle(session, model, ended, status, errors)


async def _launch(session: Session, model: CliModel, resume: str | None) -> Launch:
    capsule, inference = session.capsule, session.capsule.manifest.inference
    assert inference
    name = session.output.path.parent.name if session.nested else model.provider
    state = StateFolder(cli_home.states_folder(session.folder), name)
    if resume and model.transport == "process" and not state.path.exists():
        for place, file in NATIVE[model.provider].users_session(resume).items():
            state.write(place, file.read_bytes())
    has_skills = any(artifact.role == "skill" for artifact in capsule.artifacts)
    return Launch(
        model,
        state,
        system=system_prompt(session) if has_skills else capsule.system_prompt,
        resume=resume,
        max_turns=inference.max_turns,
        budget_usd=await session.host.permit_model_call() if capsule.billable else None,
        confined=session.sandbox.containment != "advisory",
        restricted=restricted_kinds(capsule),
    )


async def _run(
    session: Session, launch: Launch, prompt: str, progress: Progress, errors: OutputLog
) -> tuple[Ended, Exit | None]:
    model, cli = launch.model, CLIS[launch.model.provider]
    setup = cli.setup(launch)
    env = {**_listed_variables(session, model), **setup.env}
    start = Start(launch, [model.command, *model.args, *setup.args], env, setup.mode, prompt)
    if model.transport == "acp":
        from mur_mcp.job.runners.agent_cli.acp import drive
    else:
        drive = native.drive
    ended, status = None, None
    lock = session.machine.home.private / f"{model.provider}-login.lock"
    async with (
        furnished(launch.state, cli, setup.files, lock, lambda: progress.steps > 0),
        progress.bounded(),
    ):
        ended, status = await drive(session, start, progress, errors)
    if progress.stop:
        raise Stopped(progress.stop)
    if ended:
        return ended, status
    if session.output.total:
        return Ended("interrupted"), status
    return Ended("failed", f"it exited with code {status and status.code} and no result event"), status


def _listed_variables(session: Session, model: CliModel) -> dict[str, str]:
    """Keys are withheld from every other process. A sub-capsule has only those that its job lists too."""
    names = set(model.variables)
    if session.nested:
        names &= set(session.spec.capsule.manifest.capabilities.env.allow)
    return {name: os.environ[name] for name in names if name in os.environ}


def _settle(
    session: Session, model: CliModel, ended: Ended, status: Exit | None, errors: OutputLog
) -> Settlement:
    if ended.verdict == "done":
        settlement = Settlement.done()
    elif stop := _stop(session, model, ended):
        settlement = Settlement.stopped(stop, session.totals.turns)
    elif ended.verdict == "no_login":
        what = f"{model.command} is not logged in: {ended.detail}"
        settlement = Settlement.failed(MurError("E-LLM-001", what, CLIS[model.provider].sign_in))
    else:
        what = f"{model.command} failed: {ended.detail} {errors.tail(500)}".strip()
        settlement = Settlement.failed(MurError("E-RUN-007", what))
    if status is None:
        return settlement
    advice = advice_on(session, status, errors)
    if ended == Ended("interrupted") and status.code:
        crash = f"{model.command} exited with code {status.code}: {quoted(errors.tail(300), 400)}"
        advice = "\n".join(filter(None, (crash, advice)))
    return replace(settlement, resource_limit=status.resource_limit, advice=advice)


def _stop(session: Session, model: CliModel, ended: Ended) -> Stop | None:
    resume = f"continue it: {session.spec.resume_with}"
    match ended.verdict:
        case "interrupted":
            return interrupted(session, None, None)
        case "max_turns":
            return out_of_turns(session)
        case "max_tokens":
            return Stop("max_tokens", f"the reply met {model.command}'s own output limit; {resume}")
        case "cost_usd":
            return Stop("cost_usd", f"raise cost_usd, and {resume}")
        case "no_answer":
            return Stop("no_answer", f"it said nothing, or gave up at a failed or refused call; {resume}")
        case "refusal":
            return Stop("refusal", "the model declined the task; reword it, or use another model")
    return None
