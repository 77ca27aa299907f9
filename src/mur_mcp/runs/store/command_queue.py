"""The table through which one process asks something of a run's owner."""

from mur_mcp.runs.store.database import Database


class CommandQueue:
    """Commands and their replies, as text."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def send(self, key: int, server: str, command: str) -> int:
        """Returns the command's number."""
        sql = "INSERT INTO commands (run, server, command) VALUES (?, ?, ?)"
        return await self._db.write(lambda db: db.execute(sql, (key, server, command)).lastrowid or 0)

    def waiting_for(self, server: str) -> list[tuple[int, int, str]]:
        """The number, the run's key and the text of each."""
        return self._db.rows(
            "SELECT id, run, command FROM commands WHERE server = ? AND reply IS NULL", server
        )

    def answer(self, number: int, reply: str) -> None:
        self._db.post("UPDATE commands SET reply = ? WHERE id = ?", [reply, number])

    def reply_to(self, number: int) -> str | None:
        rows = self._db.rows("SELECT reply FROM commands WHERE id = ?", number)
        return rows[0][0] if rows else None

    def forget(self, number: int) -> None:
        self._db.post("DELETE FROM commands WHERE id = ?", [number])
