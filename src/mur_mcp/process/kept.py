"""The server's account of what the fork server's namespace keeper holds."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from mur_mcp.process.helper.mount_calls import STAGE
from mur_mcp.process.spawner import Spawner


@dataclass(eq=False)
class Kept:
    """A namespace or a staged mount. It is dropped with its last user."""

    key: int
    # What it uses in turn.
    needs: Sequence["Kept"]
    users: int = 1
    name: Hashable = None

    @property
    def staged(self) -> str:
        return f"{STAGE}/{self.key}"

    def again(self) -> "Kept":
        """Counts one more user."""
        self.users += 1
        return self


class Keeper:
    """Orders things from the fork server without waiting for them, and counts their users."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._keys = itertools.count()
        self._named: dict[Hashable, Kept] = {}

    def new(self, kind: str, *arguments: object, needs: Sequence[Kept] = ()) -> Kept:
        """Takes over the caller's use of `needs`."""
        kept = Kept(next(self._keys), needs)
        self._spawner.tell("keep", (kept.key, kind, arguments))
        return kept

    def shared(self, name: Hashable, make: Callable[[], Kept]) -> Kept:
        if name in self._named:
            return self._named[name].again()
        self._named[name] = kept = make()
        kept.name = name
        return kept

    def release(self, *used: Kept) -> None:
        keys, pending = [], list(used)
        for kept in pending:
            kept.users -= 1
            if not kept.users:
                self._named.pop(kept.name, None)
                keys.append(kept.key)
                pending += kept.needs
        if keys:
            self._spawner.tell("drop", keys)

    async def lend(self, what: str, kept: Kept, family: int = 0) -> int:
        """A descriptor of the `namespace`, of the `root` in it, or of a new `socket` in it."""
        descriptor = await self._spawner.ask("lend", (what, kept.key, int(family)))
        assert descriptor is not None
        return descriptor

    async def settle(self) -> None:
        """Returns once all that was released is gone."""
        if self._spawner.alive:
            await self._spawner.ask("nothing")
