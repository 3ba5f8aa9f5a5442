"""One module for each command, and the report formats."""
