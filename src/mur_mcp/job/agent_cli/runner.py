"""Starting a CLI on a task or on its saved session, and settling the job by how it ended."""

import os
from dataclasses import replace
from functools import partial

from mur_mcp.agent_clis import CLIS, NATIVE
from mur_mcp.agent_clis.base import CliLaunch, Setup, StateFolder, restricted_kinds
from mur_mcp.agent_clis.keys import Keys
from mur_mcp.agent_clis.reports import CliEnding, JsonLines
from mur_mcp.config.agent_clis import CliModel
from mur_mcp.config.capsule import Capsule
from mur_mcp.errors import MurError, quoted
from mur_mcp.job.agent.prompt import capsule_prompt
from mur_mcp.job.agent.stops import AgentStops
from mur_mcp.job.agent_cli.progress import Progress
from mur_mcp.job.agent_cli.traffic import ModelTraffic
from mur_mcp.job.commands import advice_on
from mur_mcp.job.seam import Noted, Settlement, Stop, Stopped
from mur_mcp.job.session import Session
from mur_mcp.models import prices
from mur_mcp.process.process import Exit
from mur_mcp.records.logs import OutputLog
from mur_mcp.sandbox.sandbox import Sandbox

_CONTINUE = "Continue from where you stopped."
_OWN_WORD = (
    "the ending is the agent's own word: its model's replies did not pass the gateway, and ACP agents also "
    "say end_turn after a cut reply or an HTTP error. To be sure, follow it with a job that runs the tests"
)
_UNMETERED = (
    "may report its spend only at the end of its task, so cost_usd is not enforced within one job; "
    "set a deadline too"
)
_TO_GRANT = "a variable that it needs can be listed in capabilities.env.allow, where the job can read it"
_REMEDIES = {
    "max_tokens": "the reply met {command}'s own output limit; continue it: {resume}",
    "cost_usd": "raise cost_usd, and continue it: {resume}",
    "no_answer": "it said nothing, or gave up at a failed or refused call; continue it: {resume}",
    "refusal": "the model declined the task; reword it, or use another model",
}


async def run_agent_cli(session: Session, task: str, message: str | None) -> Settlement:
    capsule, sandbox, totals = session.capsule, session.sandbox, session.totals
    model = capsule.models[0]
    assert isinstance(model, CliModel)
    progress = Progress(model, session.output, totals, session.approvals)
    stops = AgentStops(capsule, session.spec.resume_with)
    name = session.output.path.parent.name if session.nested else model.provider
    state = StateFolder(session.folder.root / "cli", name)
    if progress.saved_session and model.transport == "process" and not state.path.exists():
        for place, file in NATIVE[model.provider].users_session(progress.saved_session).items():
            state.write(place, file.read_bytes(), lasting=True)
    variables = _listed_variables(model, capsule, session.spec.capsule)
    lock = session.machine.home.private / f"{model.provider}-login.lock"

    async def start(launch: CliLaunch) -> tuple[CliEnding, Exit | None]:
        traffic = ModelTraffic(model, progress)
        keys = Keys(dict(variables), sandbox.open_gateway, traffic.watch, lock, sandbox.cwd)
        try:
            setup = await _furnish(launch, keys)
            if model.transport == "acp" and launch.budget_usd is not None and not keys.watches:
                progress.warn(_UNMETERED)
            async with progress.bounded(launch.max_turns, stops.out_of_turns(), keys.keep_fresh):
                ended, status = await _drive(sandbox, launch, setup, progress, errors)
        finally:
            state.clear()
        overheard = await traffic.ending()
        if model.transport == "acp" and ended.verdict in ("done", "no_answer"):
            session.host.emit(Noted(note="" if overheard or ended.verdict != "done" else _OWN_WORD))
            ended = overheard if overheard and overheard.verdict != "done" else ended
        if keys.withheld and ended.verdict in ("no_login", "failed"):
            names = ", ".join(dict.fromkeys(keys.withheld))
            progress.warn(f"was not given these secrets of its settings: {names}; {_TO_GRANT}")
        return ended, status

    try:
        if model.billed_as == "usage_billed":  # loads the price list, which is slow
            await session.machine.in_thread(prices.is_priced, model)
        launch = CliLaunch(
            model,
            state,
            system=capsule_prompt(capsule) if capsule.artifacts_of("skill") else capsule.system_prompt,
            prompt="\n\n".join(filter(None, (task, message))),
            resume=None,
            max_turns=capsule.inference.max_turns,
            budget_usd=await session.host.permit_model_call() if capsule.billable else None,
            confined=sandbox.containment != "advisory",
            restricted=restricted_kinds(capsule),
        )
        with OutputLog(session.folder.logs / "agent-cli.log") as errors:
            saved = progress.saved_session
            ended, status = await start(
                replace(launch, resume=saved, prompt=message or _CONTINUE) if saved else launch
            )
            if saved and ended.verdict == "no_session":
                progress.warn("could not reopen its session, so it began the task anew")
                errors.clear()
                ended, status = await start(launch)
            outcome = _outcome(model, ended, stops, progress.output, errors)
            settlement = Settlement.stopped(outcome, totals.turns) if isinstance(outcome, Stop) else outcome
            if not status:
                return settlement
            advice = advice_on(sandbox, status, errors)
            if ended == CliEnding("interrupted") and status.code:
                crash = f"{model.command} exited with code {status.code}: {quoted(errors.tail(300), 400)}"
                advice = "\n".join(filter(None, (crash, advice)))
        return replace(settlement, resource_limit=status.resource_limit, advice=advice)
    except Stopped as stopped:
        return Settlement.stopped(stopped.stop, totals.turns)


def _listed_variables(model: CliModel, capsule: Capsule, outermost: Capsule) -> dict[str, str]:
    """The server's, keys included. A sub-capsule has only those that its job lists too."""
    names = set(model.variables) - outermost.secret_variables
    if capsule is not outermost:
        names &= set(outermost.manifest.capabilities.env.allow)
    return {name: os.environ[name] for name in names if name in os.environ}


async def _furnish(launch: CliLaunch, keys: Keys) -> Setup:
    cli = CLIS[launch.model.provider]
    launch.state.furnish(cli.shared(), {})
    try:
        setup = await cli.setup(launch, keys)
    except (TypeError, AttributeError):
        what = f"a setting of {launch.model.provider}'s has not the form that it should have"
        raise MurError("E-RUN-007", what, f"run `{launch.model.provider}`, which says which") from None
    launch.state.furnish({}, setup.files)
    return replace(setup, env={**keys.variables, **setup.env})


async def _drive(
    sandbox: Sandbox, launch: CliLaunch, setup: Setup, progress: Progress, errors: OutputLog
) -> tuple[CliEnding, Exit | None]:
    model = launch.model
    spawn = partial(
        sandbox.spawn, [model.command, *model.args, *setup.args], split_stderr=True, env=setup.env
    )
    if model.transport == "acp":
        from mur_mcp.job.agent_cli.acp import AcpClient  # the library is slow to load

        client = AcpClient(await spawn(interactive=True), launch, setup, progress)
        ended, status = await client.run(str(sandbox.cwd), errors)
    else:
        transcript = NATIVE[model.provider].transcript(launch, progress)
        lines, process = JsonLines(transcript.take), await spawn(stdin=setup.stdin.encode())
        try:
            status = await process.pump(lines.feed, errors.write)
        finally:
            lines.feed(b"\n")
            transcript.catch_up()
        ended = transcript.ending(errors.tail(4096))
    silent = CliEnding("failed", f"it exited with code {status and status.code} and no result event")
    return ended or (CliEnding("interrupted") if progress.output.total else silent), status


def _outcome(
    model: CliModel, ended: CliEnding, stops: AgentStops, output: OutputLog, errors: OutputLog
) -> Stop | Settlement:
    match ended.verdict:
        case "done":
            return Settlement.done()
        case "interrupted":
            return stops.interrupted(output)
        case "max_turns":
            return stops.out_of_turns()
        case "max_tokens" | "cost_usd" | "no_answer" | "refusal" as reason:
            return Stop(reason, _REMEDIES[reason].format(command=model.command, resume=stops.resume_with))
        case "no_login":
            what = f"{model.command} is not logged in: {ended.detail}"
            return Settlement.failed(MurError("E-LLM-001", what, CLIS[model.provider].sign_in))
    what = f"{model.command} failed: {ended.detail} {errors.tail(500)}".strip()
    return Settlement.failed(MurError("E-RUN-007", what))
