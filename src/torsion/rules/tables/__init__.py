"""The tables that make up the server's state in memory. `rules.state.Cluster` holds one of each.

A table keeps its own indexes, so rules change it only through its methods. Tables store nothing:
a rule that changes a stored record also adds that record to the cluster's batch.
"""
