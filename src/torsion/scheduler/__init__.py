"""Deciding which waiting job starts next, and on which nodes. It does no I/O."""
