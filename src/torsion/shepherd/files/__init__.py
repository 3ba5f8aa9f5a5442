"""A run's files: its output, its TMPDIR, staging, and copies between hosts."""
