"""What one call opens to its jobs, beyond their capsule and their project."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

GrantKind = Literal["read", "write", "env"]
GRANT_KINDS: tuple[GrantKind, ...] = ("read", "write", "env")


class Grants(BaseModel):
    """Paths to read, paths to write, and names of variables."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    env: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.read or self.write or self.env)

    @classmethod
    def of(cls, pairs: Iterable[tuple[GrantKind, str]]) -> "Grants":
        unique = list(dict.fromkeys(pairs))
        return cls(**{kind: tuple(value for its, value in unique if its == kind) for kind in GRANT_KINDS})

    def pairs(self) -> list[tuple[GrantKind, str]]:
        return [(kind, value) for kind in GRANT_KINDS for value in getattr(self, kind)]
