"""Taking a checkpoint image of a run, and restarting a run from one."""
