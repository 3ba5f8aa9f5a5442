"""The cluster's certificate authority, and TLS between hosts and the server."""
