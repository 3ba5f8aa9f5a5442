"""Answering the requests that change nothing. `router.py` says which module answers which."""
