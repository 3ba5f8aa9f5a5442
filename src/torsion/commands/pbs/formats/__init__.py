"""The layouts in which qstat prints jobs, queues and the server."""
