"""An agent CLI that runs its own loop, inside the job's sandbox."""
