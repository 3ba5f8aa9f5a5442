"""The most slots and GPUs that one node can have.

These are in a module of their own so that commands can check them without importing msgspec.
"""

MAX_SLOTS = 100_000
MAX_GPUS = 1024
