"""The parent of a job, which outlives pbs_mom. Standard library only."""
