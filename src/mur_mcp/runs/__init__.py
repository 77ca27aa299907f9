"""Runs: dispatch, queue, fleet loop, store and liveness."""
