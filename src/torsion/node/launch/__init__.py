"""Getting a run from the server's start order to a shepherd."""
