"""Fleets: rounds of planned steps, in one folder and on one budget. The run's driver runs their jobs."""
