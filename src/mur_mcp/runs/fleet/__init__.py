"""Fleets: rounds of planned steps on one budget."""
