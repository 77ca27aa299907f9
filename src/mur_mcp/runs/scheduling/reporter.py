"""What a live run tells the store and those who wait on it."""

import json
from collections.abc import Callable
from pathlib import Path

from mur_mcp.job.machine import Clock
from mur_mcp.job.seam import Stop, StopReason
from mur_mcp.runs.planning.plan import Plan
from mur_mcp.runs.planning.scopes import resume_call
from mur_mcp.runs.store import RunWriter

_MAX_WARNINGS = 50


class RunReporter:
    """Names a run, records its warnings and messages, and wakes its waiting callers."""

    def __init__(
        self, plan: Plan, folder: Path, writer: RunWriter, clock: Clock, wake: Callable[[], None]
    ) -> None:
        self.run_id, self.folder, self.writer = plan.run_id, folder, writer
        # A fleet's messages, with their senders.
        self.posts: list[tuple[str, str]] = []
        self._via, self._clock, self._wake = plan.request.via, clock, wake
        self._warnings = list(plan.warnings)
        self._heartbeat_secs = plan.catalog.settings.runs.heartbeat_interval_secs
        self._last_heartbeat = 0.0

    def branch(self, suffix: object) -> str:
        return f"mur-mcp/{self.run_id.replace('.', '-')}-{self.folder.name[-4:]}/{suffix}"

    def stop_for(self, reason: StopReason, job: int | None = None) -> Stop:
        return Stop(reason, f"resume it: {resume_call(self._via, self.run_id, job)}")

    def stop_because_of(self, reason: StopReason, job: int, *, failed: bool) -> Stop:
        flag = (" --failed" if self._via == "cli" else " failed=true") * failed
        cause = f"job {job} {'failed' if failed else 'was stopped'}"
        return Stop(reason, f"{cause}; resume both: {resume_call(self._via, self.run_id)}{flag}")

    def notify(self) -> None:
        """Wakes the callers once they can read what has been written so far."""
        self.writer.db.after_commit(self._wake)

    def warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(text)
            self.writer.set_run(warnings=json.dumps(self._warnings))
            self.notify()

    def post(self, sender: str, text: str) -> None:
        self.posts.append((sender, text))
        self.writer.say("message", sender, text)

    def heartbeat(self) -> None:
        """However many jobs beat, a waiting caller hears about one for each interval."""
        if (now := self._clock.now()) - self._last_heartbeat >= self._heartbeat_secs / 2:
            self._last_heartbeat = now
            self._wake()
