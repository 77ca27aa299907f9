"""The files that a job works on: copies, their changes, and bringing those back."""
