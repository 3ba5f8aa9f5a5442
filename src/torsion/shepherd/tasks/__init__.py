"""Serving pbsdsh, pbs_tmrsh and `qsub -I` inside a running job."""
