"""Hand long work to the background, under limits, and collect an honest result."""

__version__ = "0.1.0"
