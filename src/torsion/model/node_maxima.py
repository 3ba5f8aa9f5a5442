"""The most that one node can have. Commands check these without importing the records."""

MOST_SLOTS, MOST_GPUS = 100_000, 1024
