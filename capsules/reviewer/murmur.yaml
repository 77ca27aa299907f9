name: reviewer
version: 1.0.0
description: A read-only agent that reviews code and reports what is wrong.
capabilities:
  shell:
    allow: [bash]
  filesystem:
    read_only: true
inference:
  system_prompt: |
    You review the code in the current folder. You can read and search it, but not change it.
    Look for real faults: wrong behaviour, missed cases, tests that prove nothing.
    Your last message lists each finding with its file and line, the worst first, or says that you found none.
