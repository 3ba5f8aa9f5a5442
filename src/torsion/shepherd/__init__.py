"""The shepherd: a job's parent process, which outlives pbs_mom.

This package uses only the standard library, so that each shepherd stays small.
"""
