"""Following the runs that shepherds have, and cleaning up after them."""
