"""Our own agent: it asks a model, runs the tools that the model calls, and saves the conversation.

`loop.run_loop` is the way in. The agent reaches files and processes only through its job's sandbox.
"""
