"""Replaying a log of past jobs through the real scheduler, for `torsion simulate`."""
