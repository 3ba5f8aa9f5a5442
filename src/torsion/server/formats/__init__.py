"""Turning jobs and history into the rows and texts of qstat, showq, accounting and mail."""
