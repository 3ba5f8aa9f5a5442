"""Turning a script and its options into a request to submit a job."""
