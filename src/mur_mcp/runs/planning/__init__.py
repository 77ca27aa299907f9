"""What a call, or a resume, will run, and whether its caller may. It reads config, and changes nothing."""
