"""The dashboard, the REST API and metrics: a process of its own, and only a client."""
