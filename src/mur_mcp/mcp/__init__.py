"""MCP tools, schemas, replies and transports."""
