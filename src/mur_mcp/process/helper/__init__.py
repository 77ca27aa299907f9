"""What runs in the fork server. It starts without site-packages, so it imports the standard library alone."""
