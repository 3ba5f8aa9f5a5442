"""Where the server's records outlive it."""
