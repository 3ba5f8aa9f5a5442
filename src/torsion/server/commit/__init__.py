"""Applying events to the rules and committing the result, before any effect is performed."""
