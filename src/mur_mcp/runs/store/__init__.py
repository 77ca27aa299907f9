"""The SQLite store that all servers share: all SQL, and the migrations."""
