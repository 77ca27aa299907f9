"""Running jobs on a Ray cluster, through the same seam as in this process. Only this package uses Ray."""
