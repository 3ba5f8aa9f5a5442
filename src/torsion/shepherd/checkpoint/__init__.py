"""Taking a run's image, and restarting from one."""
