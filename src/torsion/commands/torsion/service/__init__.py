"""Starts, stops and probes this host's daemons, on request or at boot."""
