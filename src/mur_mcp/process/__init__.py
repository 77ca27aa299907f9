"""Starting processes, carrying their streams, and stopping them.

Every process of a job is started in one way: `spawner` sends a `Launch` to the fork server in `helper/`,
which forks, confines the child as the launch says, and reports its exit. This package owns the fork server
and our ends of each process's streams. It decides no policy, and knows nothing of jobs.
"""
