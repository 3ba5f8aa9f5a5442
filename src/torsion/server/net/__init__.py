"""The server's connections to clients and to nodes, and what it does with their messages."""
