"""Executing a run on this node as its user, from the prologue to the epilogue.

Start reading at `lifecycle`.
"""
