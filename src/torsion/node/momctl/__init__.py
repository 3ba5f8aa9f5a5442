"""Answering the momctl command."""
