"""Answering the requests that change nothing."""
