"""Choosing running jobs to displace for a job that may preempt them."""
