"""The fleet loop: plan a round, run its steps, judge it, and repeat until it is done or a bound bites."""

import math
from collections.abc import Sequence

import anyio

from mur_mcp.config.limits import ITERATION_CEILING
from mur_mcp.errors import MurError
from mur_mcp.runs.fleet import routing
from mur_mcp.runs.fleet.crew import Crew, Result
from mur_mcp.runs.fleet.routing import BadAnswer, Step
from mur_mcp.runs.fleet.workspace import workspace
from mur_mcp.runs.planning.plan import CHECK_CAPSULE
from mur_mcp.runs.scheduling.budget import ProgressWatch
from mur_mcp.runs.scheduling.live_run import LiveRun, Order, Shared
from mur_mcp.runs.store.reader import Store
from mur_mcp.session.disk_usage import fingerprint
from mur_mcp.session.fence import fenced
from mur_mcp.session.machine import Machine
from mur_mcp.session.settlement import Settlement, Stop, Stopped

# Keeps a fleet that gets nowhere from spinning until `stuck` ends it.
_IDLE_ROUND_PAUSE_SECS = 0.5
_POSTS_SHOWN = 8
_FEEDBACK_CHARS = 24_000


class FleetLoop:
    def __init__(
        self, run: LiveRun, store: Store, machine: Machine, again: Sequence[Order], message: str | None
    ):
        assert run.plan.fleet
        self._run, self._store, self._machine = run, store, machine
        self._spec, request = run.plan.fleet.spec, run.plan.request
        self._bounds = run.plan.bounds[self._spec.members[0]]
        self._goal = request.goal or self._spec.goal
        self._kind, _, self._condition = (part.strip() for part in self._spec.loop.done_when.partition(":"))
        can_judge = self._kind in ("command", "marker") or (self._spec.router and self._kind != "queue-empty")
        self._loops = bool(can_judge) and (request.goal is None if request.loop is None else request.loop)
        self._crew = Crew(run, store, again, message)
        self._state = self._crew.state
        run.posts = [
            (event.sender, event.text) for event in store.channel(run.ledger.key) if event.kind == "message"
        ]
        if message:
            self._state.instructions.append(message)
            run.ledger.say("message", "caller", message)
            if not again and not store.jobs_in(run.ledger.key, ["stopped"]):
                self._close_round("")

    async def run(self) -> Settlement:
        run = self._run
        async with anyio.create_task_group() as timer:
            seconds = None if run.launcher else self._bounds.deadline.value
            ends_at = seconds and run.clock.now() + seconds
            timer.start_soon(self._enforce_deadline, ends_at or math.inf)
            ending = await self._work(ends_at)
            timer.cancel_scope.cancel()
        run.ledger.say("settlement", "fleet", ending.card)
        return ending

    async def _enforce_deadline(self, ends_at: float) -> None:
        with self._run.clock.until(ends_at):
            await anyio.sleep_forever()
        self._run.halt(Stop.at(self._bounds.deadline))

    async def _work(self, ends_at: float | None) -> Settlement:
        run = self._run
        try:
            async with workspace(run, self._store, self._machine) as (cwd, worktree):
                watch = (
                    run.launcher.watch
                    if run.launcher
                    else ProgressWatch(self._bounds.stuck, run.clock, run.warn)
                )
                is_callers = bool(run.plan.cwds) and not worktree
                run.shared = Shared(cwd, is_callers, worktree, watch, ends_at)
                while not (ending := await self._round(run.shared)):
                    if self._state.round >= ITERATION_CEILING:
                        raise Stopped(Stop("iteration_ceiling", "start the fleet again"))
                return ending
        except Stopped as stopped:
            return Settlement.stopped(stopped.stop, self._state.round)
        except MurError as error:
            return Settlement.failed(error)

    async def _round(self, shared: Shared) -> Settlement | None:
        run, state = self._run, self._state
        progress_before = shared.watch.last_progress
        # Commands and scripts make no tool calls, so only the files show their progress.
        files_before = await self._machine.in_thread(fingerprint, shared.cwd) if self._loops else 0
        if not state.jobs:
            self._require_budget(shared)
            state.round += 1
        if not state.steps:
            state.steps = await self._plan()
            self._crew.save()
        results = await self._execute(state.steps)
        if self._loops and files_before != await self._machine.in_thread(fingerprint, shared.cwd):
            shared.watch.progress()
        summary = "\n\n".join(result.report() for result in results)
        run.ledger.set_run(result=results[0].output if len(results) == 1 else summary)
        self._require_whole(results, shared)
        if self._loops and all(result.job.error for result in results):
            return Settlement(
                "failed", f"{results[0].job.settlement} (every step of round {state.round} failed)"
            )
        done, finding = await self._judge(results, summary)
        if done or not self._loops:
            return self._settle(results, done)
        self._close_round(f"{summary[-_FEEDBACK_CHARS:]}\n\nIt was not enough: {finding}")
        if shared.watch.last_progress == progress_before:
            await run.clock.sleep(_IDLE_ROUND_PAUSE_SECS)
        return None

    def _close_round(self, feedback: str) -> None:
        self._state.steps, self._state.jobs, self._state.feedback = [], {}, feedback
        self._crew.save()

    def _require_budget(self, shared: Shared) -> None:
        if self._run.stop:
            raise Stopped(self._run.stop)
        if self._run.plan.billable:
            self._run.purse.require_funds()
        shared.watch.require_progress()

    def _require_whole(self, results: Sequence[Result], shared: Shared) -> None:
        """Raises if one of the fleet's own bounds, and not a member's trouble, is what cut these short."""
        reasons = {result.job.stop_reason for result in results}
        if "deadline" in reasons:
            self._run.halt(Stop.at(self._bounds.deadline))
        if self._run.stop or reasons & {"cost_usd", "stuck"}:
            self._require_budget(shared)

    def _brief(self) -> str:
        state, posts = self._state, self._run.posts[-_POSTS_SHOWN:]
        parts = [f"The fleet's goal: {self._goal}", *(f"Rule: {rule}" for rule in self._spec.rules)]
        parts += [f"The caller adds: {message}" for message in state.instructions]
        if posts:
            parts.append(
                "Messages from the fleet:\n"
                + fenced("\n".join(f"{who}: {text[:2000]}" for who, text in posts))
            )
        if state.feedback:
            parts.append(f"The last round's results:\n{state.feedback}")
        return "\n\n".join(parts)

    async def _ask_router(self, purpose: str, prompt: str) -> Result:
        assert self._spec.router and self._run.shared
        self._run.ledger.set_run(activity=f"{self._spec.router} is {purpose}")
        result = await self._crew.perform(purpose, self._spec.router, prompt)
        self._require_whole([result], self._run.shared)
        self._flag(result)
        return result

    async def _plan(self) -> list[Step]:
        members = {name: self._run.plan.capsules[name] for name in self._spec.members}
        if self._spec.router and len(members) > 1:
            first = prompt = routing.plan_prompt(self._brief(), members)
            for purpose in ("planning", "planning again"):
                answer = await self._ask_router(purpose, prompt)
                try:
                    if answer.job.state != "done":
                        raise BadAnswer(f"it did not arrive whole ({answer.job.settlement})")
                    return routing.read_plan(answer.output, list(members))
                except BadAnswer as reason:
                    self._run.ledger.say("bad-plan", self._spec.router, str(reason))
                    prompt = routing.replan_prompt(first, answer.output, reason)
            self._run.warn(
                f"round {self._state.round}: the router gave no usable plan, so every member got the goal"
            )
        return routing.everyone(self._goal, self._spec.members)

    async def _execute(self, steps: Sequence[Step]) -> list[Result]:
        results: dict[str | None, Result] = {}
        ended = {step.id: anyio.Event() for step in steps}
        failures: list[MurError] = []

        async def take(step: Step) -> None:
            for name in step.depends_on:
                await ended[name].wait()
            try:
                results[step.id] = await self._delegate(step, [results[name] for name in step.depends_on])
            except MurError as error:
                failures.append(error)
                group.cancel_scope.cancel()
            else:
                ended[step.id].set()

        self._run.ledger.set_run(activity=f"running steps: {', '.join(step.member for step in steps)[:300]}")
        async with anyio.create_task_group() as group:
            for step in steps:
                group.start_soon(take, step)
        if failures:
            raise failures[0]
        return [results[step.id] for step in steps]

    async def _delegate(self, step: Step, inputs: Sequence[Result]) -> Result:
        capsule, purpose = self._run.plan.capsules[step.member], f"step {step.id}"
        given = "\n\n".join(result.report() for result in inputs)[-_FEEDBACK_CHARS:]
        given = given and f"The results that this step depends on:\n{given}"
        context = "\n\n".join(filter(None, (self._brief(), given)))
        # A command line or a tool's input must stay exactly as written, so their context goes in a variable.
        task = step.task
        if capsule.kind == "agent":
            marker = f'\n\nOnce the whole goal is met, write "{self._condition}" alone on a line.'
            task = f"{task}\n\n{context}{marker * (self._kind == 'marker')}"
        elif capsule.kind == "script" and given:
            task = f"{task}\n\n{given}"
        if purpose not in self._state.jobs:
            self._run.ledger.say("delegation", self._spec.router or "fleet", f"to {step.member}: {step.task}")
        result = await self._crew.perform(
            purpose, step.member, task, context=context * (capsule.kind == "command")
        )
        self._flag(result)
        return result

    def _flag(self, result: Result) -> None:
        job = result.job
        if job.state != "done" and not self._run.stop:
            self._run.warn(f"round {self._state.round}, job {job.job} ({job.agent}): {job.settlement}")

    async def _judge(self, results: Sequence[Result], summary: str) -> tuple[bool | None, str]:
        """Whether the goal is met, and the evidence. None where nothing judges it."""
        if self._kind == "command":
            assert self._run.shared
            self._run.ledger.set_run(activity="running the done_when command")
            check = await self._crew.perform("check", CHECK_CAPSULE, self._condition, check=True)
            self._require_whole([check], self._run.shared)
            finding = f"the check `{self._condition}` ran in {check.report()}"
            self._run.ledger.set_run(result=f"{summary}\n\n{finding}")
            return check.job.state == "done", finding
        if not self._loops:
            return None, ""
        if self._kind == "marker":
            # A reply that was cut short could end in the marker by accident.
            texts = [result.output for result in results if result.job.state == "done"]
            lines = (
                line.strip()
                for text in (*texts, *(text for _, text in self._run.posts))
                for line in text.split("\n")
            )
            return self._condition in lines, "nobody has written the marker"
        prompt = routing.verdict_prompt(self._brief(), self._spec.loop.done_when, summary[-_FEEDBACK_CHARS:])
        answer = await self._ask_router("judging", prompt)
        return (
            routing.read_verdict(answer.output)
            if answer.job.state == "done"
            else (False, "the router gave no verdict")
        )

    def _settle(self, results: Sequence[Result], done: bool | None) -> Settlement:
        rounds = self._state.round
        if done is False:
            return Settlement(
                "failed", "✗ failed: the done_when command did not pass · run it with loop to keep trying"
            )
        if not self._loops:
            jobs = [result.job for result in results]
            if failed := [job for job in jobs if job.state == "failed"]:
                return Settlement(
                    "failed", f"✗ failed: {len(failed)} of {len(jobs)} steps · read job {failed[0].job}"
                )
            for job in jobs:
                if job.stop_reason:
                    return Settlement("stopped", job.settlement or "", Stop(job.stop_reason, ""))
        return Settlement("done", f"✓ done in {rounds} round{'s' * (rounds != 1)}")
