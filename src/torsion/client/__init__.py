"""How commands and the Python API talk to the server."""
