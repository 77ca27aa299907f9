"""Talking to models, in three wire formats, so that a cut reply never reads as whole.

`client.ModelChain` is the way in. The package owns connections and keys, and writes no file.
"""
