"""The rules for runs: starting, suspending and ending them, and reconciling nodes' reports."""
