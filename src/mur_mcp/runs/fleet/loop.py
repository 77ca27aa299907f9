"""The fleet loop: plan a round, run its steps, judge it, and repeat until it is done or a bound bites."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

import anyio

from mur_mcp.config.limits import ITERATION_CEILING, Bound
from mur_mcp.errors import MurError, first_error
from mur_mcp.files import fingerprint
from mur_mcp.job.machine import Machine
from mur_mcp.job.seam import JobSpec, Settlement, Stop, Stopped, WorkspaceOpened
from mur_mcp.runs.fleet import steps
from mur_mcp.runs.fleet.steps import CHECK, BadAnswer, PlanStep, RoundJobs, brief, briefed
from mur_mcp.runs.planning.planner import CHECK_CAPSULE, Plan
from mur_mcp.runs.scheduling.attempt import ProgressWatch, QueuedJob, Rerun
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result, output_of, report
from mur_mcp.runs.store import Store
from mur_mcp.runs.store.records import job_folder, shared_tmp
from mur_mcp.workspace.workspace import Workspace, place_within

# Keeps a fleet that gets nowhere from spinning until `stuck` ends it.
_IDLE_ROUND_PAUSE_SECS = 0.5
_SAVE_AFTER_STOP_SECS = 5


class FleetLoop:
    """The Workload whose jobs a router plans, round by round."""

    def __init__(self, driver: RunDriver, plan: Plan, store: Store, machine: Machine, again: Rerun) -> None:
        assert plan.fleet
        self._driver, self._plan, self._machine = driver, plan, machine
        self._reporter, self._writer, self._clock = driver.reporter, driver.reporter.writer, machine.clock
        self._fleet, request, launcher = plan.fleet.spec, plan.request, driver.launcher
        bounds = plan.bounds[self._fleet.members[0]]
        self._deadline, self._ends_at = bounds.deadline, math.inf
        if bounds.deadline.value and not launcher:
            self._ends_at = self._clock.now() + bounds.deadline.value
        self._watch = (
            launcher.watch if launcher else ProgressWatch(bounds.stuck, self._clock, self._reporter.warn)
        )
        folder = self._reporter.folder
        if launcher and request.cwd:
            place = place_within(launcher.spec.place, launcher.spec.folder, Path(request.cwd))
        else:
            place = self._reporter.place(plan, request.cwd, None)
        self._place = place
        self._workspace = Workspace(machine, folder, place, self._reporter.warn)
        self._members_place = place_within(place, folder, tmp=None if launcher else shared_tmp(folder))
        self._files: Path
        self._goal = request.goal or self._fleet.goal
        self._kind, _, self._condition = self._fleet.loop.done_when.partition(":")
        can_judge = self._kind in ("command", "marker") or (
            self._fleet.router and self._kind != "queue-empty"
        )
        self._loops = bool(can_judge) and (request.goal is None if request.loop is None else request.loop)
        self._jobs = RoundJobs(driver, plan, store, again)
        self._state = self._jobs.state
        channel = store.channel(self._writer.key)
        self._reporter.posts = [(event.sender, event.text) for event in channel if event.kind == "message"]
        if again.message:
            self._take_instruction(again.message)

    async def run(self) -> Settlement:
        async with anyio.create_task_group() as timer:
            timer.start_soon(self._enforce_deadline)
            ending = await self._work()
            try:
                if not await self._unless_halted(self._close_folder, _SAVE_AFTER_STOP_SECS):
                    self._reporter.warn(
                        "the fleet's changes are kept, unsaved: it took too long after the stop"
                    )
            except MurError as error:
                ending = Settlement.failed(error)
            timer.cancel_scope.cancel()
        self._writer.say("settlement", "fleet", ending.card)
        return ending

    def assign(self, job: QueuedJob) -> tuple[JobSpec, ProgressWatch]:
        left = self._ends_at - self._clock.now()
        private = self._plan.request.ports == "private"
        spec = replace(
            job.spec(self._reporter.folder, self._members_place),
            deadline=None if left == math.inf else (left, Stop.at(self._deadline)),
            in_fleet=True,
            loopback=f"{self._reporter.folder.name}-{job.number}" if private else None,
        )
        if step := self._jobs.step_of(job.number):
            if job.attempt == 1:
                self._writer.say(
                    "delegation", self._fleet.router or "fleet", f"to {step.member}: {step.task}"
                )
            marker = self._condition if self._kind == "marker" else None
            spec = briefed(spec, self._brief(), self._jobs.inputs_of(step), marker)
            if self._state.unheard and spec.capsule.kind == "agent":
                self._state.unheard = False
                # A conversation that goes on does not read its task again.
                spec = replace(spec, message=self._state.instructions[-1] if job.attempt > 1 else None)
        return spec, self._watch

    def ended(self, job: QueuedJob, ending: Settlement) -> None:
        output = output_of(self._reporter.folder, job.number)
        said = f"job {job.number} · {report(job.request.agent, ending.card, output, ending.advice)}"
        self._writer.say(CHECK if job.number < 0 else "result", job.request.agent, said)
        if ending.state != "done" and job.number >= 0 and not self._driver.halted:
            self._reporter.warn(
                f"round {self._state.round}, job {job.number} ({job.request.agent}): {ending.card}"
            )

    def stopped(self, stop: Stop) -> Settlement:
        return Settlement.stopped(stop, self._state.round)

    def extend(self, deadline: Bound, job: int | None) -> None:
        """Its members share one deadline."""
        assert deadline.value
        if self._clock.now() + deadline.value > self._ends_at:
            self._deadline, self._ends_at = deadline, self._clock.now() + deadline.value
            for running in self._driver.running.values():
                running.extend(deadline.value, Stop.at(deadline))

    async def _open_folder(self) -> None:
        async def on_record(folder: Path, number: int, project: Path) -> None:
            self._reporter.opened(
                None, self._writer.attempt + 1, self._place, WorkspaceOpened(folder, number, project)
            )
            await self._writer.flush()

        job_folder(self._reporter.folder, None).create()
        self._files = (await self._workspace.open(on_record, self._plan.denied(*self._plan.capsules))).on_host

    async def _close_folder(self) -> None:
        if saved := await self._workspace.close():
            self._reporter.saved(*saved)

    def _take_instruction(self, message: str) -> None:
        self._state.instructions.append(message)
        self._state.unheard = True
        self._writer.say("message", "caller", message)
        if self._state.steps and not self._jobs.has_step_to_continue():
            self._jobs.close_round("")
        self._jobs.save()

    async def _enforce_deadline(self) -> None:
        while self._clock.now() < self._ends_at:
            with self._clock.until(self._ends_at):
                await anyio.sleep_forever()
        self._driver.halt(Stop.at(self._deadline))

    async def _unless_halted(self, work: Callable[[], Awaitable[None]], grace: float = 0) -> bool:
        """A slow git holds up no deadline and no cancel. False if it was cut short."""

        async def watch() -> None:
            await self._driver.until_halted()
            await anyio.sleep(grace)
            group.cancel_scope.cancel()

        with first_error():
            async with anyio.create_task_group() as group:
                group.start_soon(watch)
                await work()
                group.cancel_scope.cancel()
                return True
        return False

    async def _work(self) -> Settlement:
        try:
            if not await self._unless_halted(self._open_folder):
                self._require_budget()
            while not (ending := await self._round()):
                if self._state.round >= ITERATION_CEILING:
                    raise Stopped(Stop("iteration_ceiling", "start the fleet again"))
            return ending
        except Stopped as stopped:
            return self.stopped(stopped.stop)
        except MurError as error:
            return Settlement.failed(error)

    async def _round(self) -> Settlement | None:
        state, progress_before = self._state, self._watch.last_progress
        # Commands and scripts make no tool calls, so only the files show their progress.
        files_before = await self._fingerprint()
        if not state.jobs:
            self._require_budget()
            state.round += 1
        if not state.steps:
            state.steps, state.unheard = await self._plan_steps(), False
        self._writer.set_run(activity=f"running steps: {', '.join(s.member for s in state.steps)[:300]}")
        results = await self._jobs.perform_steps()
        if files_before != await self._fingerprint():
            self._watch.progress()
        summary = "\n\n".join(result.report() for result in results)
        chosen = [
            each for each in results if each.job.agent == self._fleet.result_from and each.job.state == "done"
        ]
        self._writer.set_run(
            result=(chosen or results)[-1].output if chosen or len(results) == 1 else summary
        )
        self._require_whole(results)
        if self._loops and all(result.job.error for result in results):
            return Settlement("failed", f"{results[0].card} (every step of round {state.round} failed)")
        done, finding = (
            (False, "the caller has added to it") if state.unheard else await self._judge(results, summary)
        )
        if done or not (self._loops or state.unheard):
            return self._settle(results, done)
        self._jobs.close_round(f"{summary[-RESULTS_CHARS:]}\n\nIt was not enough: {finding}")
        if self._watch.last_progress == progress_before:
            await self._clock.sleep(_IDLE_ROUND_PAUSE_SECS)
        return None

    async def _fingerprint(self) -> object:
        return await self._machine.in_thread(fingerprint, self._files) if self._loops else None

    def _require_budget(self) -> None:
        if self._driver.halted:
            raise Stopped(self._driver.halted)
        if self._plan.billable:
            self._driver.budget.require_funds()
        self._watch.require_progress()

    def _require_whole(self, results: Sequence[Result]) -> None:
        """Raises if one of the fleet's own bounds, and not a member's trouble, is what cut these short."""
        reasons = {result.job.stop_reason for result in results}
        if "deadline" in reasons:
            self._driver.halt(Stop.at(self._deadline))
        if self._driver.halted or reasons & {"cost_usd", "stuck"}:
            self._require_budget()

    def _brief(self) -> str:
        return brief(self._fleet, self._goal, self._state, self._reporter.posts)

    async def _ask_router(self, purpose: str, prompt: str) -> Result:
        assert self._fleet.router
        self._writer.set_run(activity=f"{self._fleet.router} is {purpose}")
        result = await self._jobs.perform(purpose, self._fleet.router, prompt)
        self._require_whole([result])
        return result

    async def _plan_steps(self) -> list[PlanStep]:
        members = {name: self._plan.capsules[name] for name in self._fleet.members}
        if self._fleet.router and len(members) > 1:
            first = prompt = steps.plan_prompt(self._brief(), members)
            for purpose in ("planning", "planning again"):
                answer = await self._ask_router(purpose, prompt)
                try:
                    if answer.job.state != "done":
                        raise BadAnswer(f"it did not arrive whole ({answer.card})")
                    return steps.read_plan(answer.output, list(members))
                except BadAnswer as reason:
                    self._writer.say("bad-plan", self._fleet.router, str(reason))
                    prompt = steps.replan_prompt(first, answer.output, reason)
            self._reporter.warn(
                f"round {self._state.round}: the router gave no usable plan, so every member got the goal"
            )
        return [PlanStep(id=member, member=member, task=self._goal) for member in members]

    async def _judge(self, results: Sequence[Result], summary: str) -> tuple[bool | None, str]:
        """Whether the goal is met, and the evidence. None where nothing judges it."""
        if self._kind == "command":
            self._writer.set_run(activity="running the done_when command")
            check = await self._jobs.perform(CHECK, CHECK_CAPSULE, self._condition)
            self._require_whole([check])
            finding = f"the check `{self._condition}` ran as job {check.job.job} in {check.report()}"
            self._writer.set_run(result=f"{summary}\n\n{finding}")
            return check.job.state == "done", finding
        if not self._loops and (self._kind in ("", "queue-empty") or _unfinished(results)):
            return None, ""
        if self._kind == "marker":
            # A reply that was cut short could end in the marker by accident.
            texts = [result.output for result in results if result.job.state == "done"]
            texts += [text for _, text in self._reporter.posts]
            lines = (line.strip() for text in texts for line in text.split("\n"))
            return self._condition in lines, "nobody has written the marker"
        prompt = steps.verdict_prompt(self._brief(), self._fleet.loop.done_when, summary[-RESULTS_CHARS:])
        answer = await self._ask_router("judging", prompt)
        if answer.job.state != "done":
            return False, "the router gave no verdict"
        return steps.read_verdict(answer.output)

    def _settle(self, results: Sequence[Result], done: bool | None) -> Settlement:
        if done is False:
            unmet = {"command": "the done_when command did not pass", "marker": "nobody wrote the marker"}
            what = unmet.get(self._kind, "the router judged that done_when is not met")
            return Settlement("failed", f"✗ failed: {what} · run it with loop to keep trying")
        rounds, unfinished = self._state.round, None if self._loops else _unfinished(results)
        return unfinished or Settlement("done", f"✓ done in {rounds} round{'s' * (rounds != 1)}")


def _unfinished(results: Sequence[Result]) -> Settlement | None:
    """How a single round ends if one of its steps did not pass."""
    if failed := [result for result in results if result.job.state == "failed"]:
        return Settlement(
            "failed", f"✗ failed: {len(failed)} of {len(results)} steps · read job {failed[0].job.job}"
        )
    stopped = next((result for result in results if result.job.stop_reason), None)
    if stopped and stopped.job.stop_reason:
        return Settlement("stopped", stopped.card, Stop(stopped.job.stop_reason, ""))
    return None
