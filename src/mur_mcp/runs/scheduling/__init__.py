"""The state machine of a run's jobs, and the driver that carries out its instructions."""
