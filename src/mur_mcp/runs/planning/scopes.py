# Stands in until its importers use planning.planner.
from mur_mcp.runs.planning import planner
from mur_mcp.runs.request import resume_call as resume_call

for_capsule, for_fleet = planner.limits_of_capsule, planner.limits_of_fleet
globally, describe = planner.global_limits, planner.describe_bound
