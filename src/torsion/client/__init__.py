"""How programs reach the server."""
