"""Until job_network.py takes what it needs."""

from typing import Any

JobContext = Any
