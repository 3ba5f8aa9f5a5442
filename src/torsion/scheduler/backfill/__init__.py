"""Reserving future resources for waiting jobs, and estimating when jobs will start."""
