"""A job that has been submitted, and the spec of its next attempt."""

from dataclasses import dataclass
from pathlib import Path

from mur_mcp.job.seam import JobSpec, Stop
from mur_mcp.runs.planning.graph import readiness
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.request import JobRequest
from mur_mcp.runs.scheduling.messages import Submission
from mur_mcp.runs.store import JobRecord, job_folder


@dataclass(slots=True)
class QueuedJob:
    """What the next attempt at a job is to do. Its `plan` holds the authority of whoever asked for it."""

    number: int
    request: JobRequest
    plan: Plan
    after: tuple[int, ...] = ()
    attempt: int = 1
    # The caller's words to an agent that is resumed.
    message: str | None = None
    spent_usd: float = 0
    iterations: int = 0
    # Whether it is running again by itself, after a failure.
    is_retry: bool = False

    @classmethod
    def again(cls, job: JobRecord, plan: Plan, after: tuple[int, ...], message: str | None) -> "QueuedJob":
        attempt = job.attempt + job.started
        return cls(job.job, job.request, plan, after, attempt, message, job.cost_usd, job.iterations)

    @property
    def submission(self) -> Submission:
        return Submission(self.number, self.after, bool(self.request.ready), self.plan.request.retries)

    def spec(self, run_folder: Path) -> JobSpec:
        """For a job on its own. A batch or a fleet then adds what its jobs share."""
        plan, job = self.plan, self.request
        settings, deadline = plan.catalog.settings.runs, plan.bounds[job.agent].deadline
        cwd = plan.cwds[job.cwd] if job.cwd else None
        return JobSpec(
            capsule=plan.capsules[job.agent],
            task=job.task,
            folder=job_folder(run_folder, self.number).root,
            resume_with=resume_call(plan.request.via, plan.run_id, None if plan.fleet else self.number),
            heartbeat_secs=settings.heartbeat_interval_secs,
            deadline=None if deadline.value is None else (deadline.value, Stop.at(deadline)),
            cwd=cwd,
            git_folders=plan.git_folders[cwd] if cwd else (),
            secrets=plan.secrets,
            auto_approve=plan.request.yes,
            env=(("MUR_JOB_INDEX", str(self.number)), ("MUR_JOB_NAME", job.name or "")),
            message=self.message,
            iterations=self.iterations,
            ready=readiness(job.ready) if job.ready else None,
            terminal=job.terminal,
            stop_grace=settings.stop_grace,
        )
