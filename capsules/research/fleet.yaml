name: research
description: A planner splits a question, readers look into its parts in parallel, and one report cites its sources.
router: planner
members: [reader, reporter]
result_from: reporter
rules:
  - The plan has two to five reader steps that depend on nothing, each on its own part of the question.
  - The plan ends with exactly one reporter step, which depends on every reader step.
  - Every claim names its source, as path:line, a URL, or the tool call that gave it.
