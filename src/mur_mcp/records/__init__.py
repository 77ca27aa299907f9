"""What we keep of a job: its folder, its logs and its trace."""
