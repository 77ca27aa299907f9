"""Running a run's jobs in order.

The state machine decides and does no I/O. The driver carries out its moves, owns each attempt's task, and is
the one that writes their rows.
"""
