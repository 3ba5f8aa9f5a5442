"""The rules for jobs: submitting, changing, holding and deleting them, and their dependencies."""
