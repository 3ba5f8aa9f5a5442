"""Checking whether this node is fit to start jobs."""
