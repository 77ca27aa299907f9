"""What a model says and costs, on the job's record."""

from mur_mcp.config.models import Model
from mur_mcp.job.seam import Noted, Spent
from mur_mcp.job.session import Session


class Recorder:
    """Streams the model's latest words into the job's output, and reports what they cost."""

    def __init__(self, session: Session, *, shown: bool = True) -> None:
        self._session, self._shown = session, shown
        self.spoke = False
        self._last_failure = ""

    def text(self, delta: str) -> None:
        if self._shown:
            if not self.spoke:
                self._session.output.clear()
            self._session.output.write_text(delta)
        self.spoke = True

    def spent(self, usd: float) -> None:
        if usd:
            self._session.host.emit(Spent(usd))

    def retrying(self, model: Model, why: str) -> None:
        self._last_failure = why
        self._session.trace.write("inference_retry", model=model.model, reason=why)

    def waiting(self, what: str) -> None:
        self._session.host.emit(Noted(activity=what))

    def cut_short(self) -> None:
        """A deadline's card alone would not show that the time went on a provider's failures."""
        if self._last_failure and not self.spoke:
            self._session.host.emit(
                Noted(note=f"it ended while retrying the model: {self._last_failure[:200]}")
            )
