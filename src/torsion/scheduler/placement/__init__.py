"""Choosing the nodes for a job."""
