"""The server's connections to commands and to nodes."""
