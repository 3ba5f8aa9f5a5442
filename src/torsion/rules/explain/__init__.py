"""Working out why a job waits and what is wrong with the cluster. Nothing here changes state."""
