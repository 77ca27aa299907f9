"""The jobs of one parallel_jobs call."""

from collections.abc import Sequence
from dataclasses import replace

from mur_mcp.config.limits import Bound
from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import JobSpec, Settlement, Stop
from mur_mcp.runs.planning.planner import Plan
from mur_mcp.runs.request import JobGraph
from mur_mcp.runs.scheduling.attempt import ProgressWatch, QueuedJob
from mur_mcp.runs.scheduling.driver import RunDriver
from mur_mcp.runs.scheduling.endings import RESULTS_CHARS, Result
from mur_mcp.runs.scheduling.state_machine import State, Submission
from mur_mcp.runs.store import JobRecord, Store, job_folder

_MOST_RESULTS = 50
_ENDED_AS = {"done": State.DONE, "failed": State.FAILED}


class Batch:
    """The Workload whose jobs, and their order, the caller gave."""

    def __init__(self, driver: RunDriver, graph: JobGraph, store: Store, clock: Clock) -> None:
        self._driver, self._graph, self._store, self._clock = driver, graph, store, clock
        self._reporter, self._key = driver.reporter, driver.reporter.writer.key
        # Deadlines that were extended before their jobs began. None stands for every job.
        self._extended: dict[int | None, Bound] = {}

    def start(self, plan: Plan) -> None:
        graph = self._graph
        self._driver.submit([QueuedJob(n, job, plan, graph.waits_for(n)) for n, job in enumerate(graph.jobs)])

    def rerun(
        self, jobs: Sequence[JobRecord], plan: Plan, message: str | None, others: Sequence[JobRecord] = ()
    ) -> None:
        """`others` are the jobs that an earlier owner left."""
        waits_for = self._graph.waits_for
        self._reporter.writer.requeue([job.job for job in jobs])
        ended = [
            (
                Submission(job.job, waits_for(job.job), bool(job.ready)),
                _ENDED_AS.get(job.state, State.STOPPED),
            )
            for job in others
        ]
        self._driver.submit([QueuedJob.again(job, plan, waits_for(job.job), message) for job in jobs], ended)

    async def run(self) -> None:
        await self._driver.until_finished()

    def assign(self, job: QueuedJob) -> tuple[JobSpec, ProgressWatch]:
        folder = self._reporter.folder
        # A copy starts from the changes of the jobs that it follows.
        follows = [job_folder(folder, each).root for each in self._graph.finished_leaders(job.number)]
        spec = job.spec(folder, self._reporter.place(job.plan, job.request.cwd, job.number, follows))
        if job.plan.request.ports == "private":
            spec = replace(spec, loopback=f"{folder.name}-{self._graph.loopback_of(job.number)}")
        longer = self._extended.get(job.number) or self._extended.get(None)
        if longer and longer.value and spec.deadline and longer.value > spec.deadline[0]:
            spec = replace(spec, deadline=(longer.value, Stop.at(longer)))
        if job.after and spec.capsule.kind == "agent":
            spec = self._with_results(job, spec)
        stuck = job.plan.bounds[job.request.agent].stuck
        return spec, ProgressWatch(stuck, self._clock, self._reporter.warn)

    def ended(self, job: QueuedJob, ending: Settlement) -> None:
        self._extended.pop(job.number, None)

    def extend(self, deadline: Bound, job: int | None) -> None:
        assert deadline.value
        self._extended[job] = deadline
        for running in self._driver.running.values():
            if job in (None, running.number):
                running.extend(deadline.value, Stop.at(deadline))

    def _with_results(self, job: QueuedJob, spec: JobSpec) -> JobSpec:
        numbers = list(dict.fromkeys((*self._graph.leaders(job.number), *job.after)))
        leaders = self._store.jobs_numbered(self._key, numbers[:_MOST_RESULTS])
        share = RESULTS_CHARS // len(leaders)
        reports = [
            f"{each.label}: a service, ready on {each.ready}"
            if each.ready
            else Result.of(each, self._reporter.folder, 4 * share).report(each.label, share)
            for each in leaders
        ]
        if len(numbers) > len(leaders):
            reports.append(f"{len(numbers) - len(leaders)} more are not shown; none of them failed.")
        given = "\n\n".join(["The results of the jobs that this one follows:", *reports])
        # A resumed agent goes on from its saved conversation, which holds their earlier results.
        stale = job.attempt > 1 and any(each.attempt > 1 and not each.ready for each in leaders)
        message = "\n\n".join(filter(None, (spec.message, given))) if stale else spec.message
        return replace(spec, task=f"{spec.task}\n\n{given}", message=message)
