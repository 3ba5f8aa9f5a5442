"""The server's rules. Pure: `rules.apply` is the one way in."""
