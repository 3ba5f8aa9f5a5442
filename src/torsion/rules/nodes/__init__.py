"""The rules for nodes: joining, going in and out of service, falling silent and failing jobs."""
