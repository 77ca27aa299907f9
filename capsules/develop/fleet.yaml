name: develop
description: A planner routes the goal to a coder and a reviewer, and judges when it is met.
router: planner
members: [coder, reviewer]
rules:
  - The reviewer checks a change after the coder has made it.
