"""What a job may touch: one policy, and the back ends that enforce it."""
