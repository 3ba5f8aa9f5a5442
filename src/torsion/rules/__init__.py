"""The server's rules: how each event changes jobs, runs and nodes. They do no I/O.

`dispatch.apply` takes an event and the time. The records to store and the effects to perform
collect in the cluster's batch, which `torsion.server` commits.
"""
