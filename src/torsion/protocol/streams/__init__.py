"""Data streams between hosts, for terminals, tasks, X11 and files."""
