"""`torsion web`: the dashboard, the REST API and metrics.

It runs as a separate process, which is only a client of the server and has no rights of its own.
"""
