"""Choosing the back end: the first that starts here, and passes the probe."""

import errno
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from mur_mcp.errors import MurError
from mur_mcp.process import kernel
from mur_mcp.sandbox.backend import Backend
from mur_mcp.sandbox.backends.landlock import Landlock
from mur_mcp.sandbox.backends.namespaces import Namespaces
from mur_mcp.sandbox.backends.seatbelt import Seatbelt
from mur_mcp.sandbox.cgroups.delegation import Launcher, start_launcher

DOCTOR = "run `mur-mcp doctor` for the fix"
_DISK_TROUBLE = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE)]
_RETRY_SECS = 2


def _candidates() -> list[type[Backend]]:
    """Best first. The last is used whatever the probe says, since it confines as far as the kernel can."""
    return [Namespaces, Landlock] if kernel.LINUX else [Seatbelt, Landlock]


@dataclass(eq=False)
class Enforcer:
    """A fork server, with its cgroups and the back end that confines its processes."""

    launcher: Launcher
    backend: Backend
    # The value of `host.sandbox` that it was chosen under.
    asked: str
    # Why each better back end is not in use.
    rejected: dict[str, str] = field(default_factory=dict)
    # What the probe found wrong with this one.
    fault: str | None = None

    chosen_at: float = field(default_factory=time.monotonic)

    def stands(self, asked: str) -> bool:
        """A choice that a passing lack of disk or descriptors spoiled is soon made again."""
        reasons = [self.fault or "", *self.rejected.values()]
        spoiled = any(words in reason for reason in reasons for words in _DISK_TROUBLE)
        overdue = spoiled and time.monotonic() - self.chosen_at > _RETRY_SECS
        return self.launcher.spawner.alive and asked == self.asked and not overdue

    def confines(self) -> bool:
        return self.backend.confines() and not self.fault

    def gaps(self) -> list[str]:
        failed = [f"the sandbox failed its self-check: {self.fault}"] if self.fault else []
        if not kernel.LINUX:
            failed += [f"the {name} sandbox cannot be used: {why}" for name, why in self.rejected.items()]
        return self.backend.gaps() + failed

    @property
    def why_no_namespaces(self) -> str:
        if why := self.rejected.get("namespaces"):
            return f"namespaces cannot be used here ({why})"
        return f"host.sandbox is {self.asked}" if kernel.LINUX else "only Linux has namespaces"

    @property
    def namespaces_remedy(self) -> str:
        if not kernel.LINUX:
            return "run the server on Linux"
        return DOCTOR if "namespaces" in self.rejected else "remove `sandbox` from `host` in config.yaml"


async def choose(asked: str, ceiling: int, probe: Callable[[Enforcer], Awaitable[str | None]]) -> Enforcer:
    """`probe` says what is wrong with one, if anything is."""
    candidates = [kind for kind in _candidates() if asked in ("auto", kind.name)]
    rejected: dict[str, str] = {}
    for kind in candidates:
        launcher = await start_launcher(ceiling)
        enforcer = Enforcer(launcher, kind(), asked, rejected)
        try:
            try:
                await enforcer.backend.start(launcher.spawner)
                fault = await probe(enforcer) if enforcer.confines() and not enforcer.gaps() else None
            except OSError as error:
                fault = str(error)
        except BaseException:
            await launcher.close()
            raise
        if not fault or kind is Landlock:
            enforcer.fault = fault
            return enforcer
        rejected[kind.name] = fault
        await launcher.close()
    why = rejected.get(asked, "this system does not have it")
    remedy = f"remove `sandbox` from `host` in config.yaml, or {DOCTOR}"
    raise MurError("E-CAP-003", f"host.sandbox is {asked}, which cannot be used here: {why}", remedy)
