"""The nouns: jobs, runs, nodes, queues and requests. Pure."""
