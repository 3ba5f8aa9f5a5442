"""The Linux library: processes, cgroups, namespaces, spawning, switching user, and files.

Shepherds import this package, so it uses only the standard library.
"""
