"""The way in for a model: the MCP server, its tools and resources, and its transports.

It turns requests into calls on a `Supervisor`, and typed views into replies. It owns only what belongs to a
client's connection, and changes runs through the supervisor alone.
"""
