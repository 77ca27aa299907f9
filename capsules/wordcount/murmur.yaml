name: wordcount
version: 1.0.0
runtime: tool
description: Counts the lines, words, characters and bytes of a text exactly, in WebAssembly. task is the text.
capabilities:
  limits:
    memory_bytes: 16MiB
    deadline_seconds: 10
