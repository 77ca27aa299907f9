"""One runner for each kind of capsule."""
