"""Linux itself: processes, cgroups, spawning and switching user.

Shepherds import this package, so it uses only the standard library.
"""
