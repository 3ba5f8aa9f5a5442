"""Applying the policy to jobs and nodes: priority, fairshare, limits and QOS."""
