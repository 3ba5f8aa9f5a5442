"""Following the runs that shepherds have taken, and cleaning up after those runs."""
