"""Checking whether this node is healthy enough to start jobs."""
