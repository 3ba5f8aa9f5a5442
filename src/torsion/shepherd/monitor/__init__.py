"""Watching a run that an executor has, from outside the job's uid and cgroup."""
