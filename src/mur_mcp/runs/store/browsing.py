"""The reads of a person who pages and filters."""

from dataclasses import dataclass

from mur_mcp.runs.store.database import Database, storable

_CHOSEN = (
    "FROM jobs WHERE run = ?1 AND (?3 = '' OR instr(lower(coalesce(name, '') || ' ' || task), lower(?3)) "
    "OR CAST(job AS TEXT) = ?3)"
)
# A fleet's jobs have names that start with their round, and its checks have negative numbers.
_BY_ROUND = "CAST(name AS INTEGER), job < 0, abs(job)"


@dataclass(frozen=True)
class JobFilter:
    """A run's jobs that are in `state` and have `text` in their name or task. An empty one allows all."""

    db: Database
    key: int
    state: str = ""
    text: str = ""

    def count(self) -> int:
        return self._column("count(*)")[0]

    def numbers(self, offset: int, limit: int, *, by_round: bool = False) -> list[int]:
        order = _BY_ROUND if by_round else "job"
        return self._column("job", f"ORDER BY {order} LIMIT ?4 OFFSET ?5", limit, offset)

    def _column(self, column: str, rest: str = "", *parameters: int) -> list[int]:
        sql = f"SELECT {column} {_CHOSEN} {'AND state = ?2' if self.state else ''} {rest}"
        rows = self.db.rows(sql, self.key, storable(self.state), storable(self.text), *parameters)
        return [row[0] for row in rows]


def run_ids(db: Database, text: str, before_key: int | None, limit: int) -> list[str]:
    """Newest first, those with `text` in their id, their fleet or their first job."""
    sql = (
        "SELECT id FROM runs LEFT JOIN jobs ON run = key AND job = 0 WHERE key < ? AND "
        "instr(lower(printf('%s %s %s %s %s', id, fleet, name, cwd, task)), lower(?)) "
        "ORDER BY key DESC LIMIT ?"
    )
    return [row[0] for row in db.rows(sql, before_key or 2**62, storable(text), limit)]


def jobs_with_changes(db: Database, key: int, limit: int) -> list[int]:
    sql = "SELECT DISTINCT job FROM change_sets WHERE run = ? AND job >= 0 AND NOT open ORDER BY 1 LIMIT ?"
    return [row[0] for row in db.rows(sql, key, limit)]
