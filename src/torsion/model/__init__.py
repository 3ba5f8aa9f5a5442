"""The records that everything else works with: jobs, runs, nodes and queues. It does no I/O."""
