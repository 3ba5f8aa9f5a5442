"""The shepherd: a job's parent process, which outlives pbs_mom.

pbs_mom starts a fork server (`fork_server`), which forks shepherds (`main`). A shepherd takes one
run at a time. If it already is the job's user and the run needs nothing special, it takes the run
through its lifecycle itself (`job`). Otherwise it forks an executor, which becomes the user and
does that, and the shepherd watches from outside the job's uid and cgroup (`monitor`).

This package uses only the standard library, so that each shepherd stays small. It imports nothing
lazily, because an upgrade may replace the files on disk while a shepherd runs.
"""
