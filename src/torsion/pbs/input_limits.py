"""The maximum size of each part of a submitted job."""

SCRIPT_BYTES = 4 * 1024 * 1024
ENVIRONMENT_BYTES = 1024 * 1024
# The kernel refuses to start a program with a longer variable or argument.
VARIABLE_BYTES = 128 * 1024 - 1
NAME_CHARACTERS = 256
PATH_BYTES = 4095
DEPENDENCIES = 10_000
ALTERNATIVES = 100  # The dependencies that `?` joins.
FOLLOWED_ARRAYS = 100  # The `aftercorr` dependencies of one array.
SWEEP_COLUMNS = 1000
ROW_BYTES = 100 * 1024
SWEEP_BYTES = 1024 * 1024 * 1024
# The parts of `nodes` or `select`, and the hosts of a list with ranges.
CHUNKS = 10_000
STAGED_PATHS = 1000
MAIL_USERS = 100
ARRAY_INDEX = 2**31 - 1
# The separate ranges that the indices of an array may come to.
ARRAY_RANGES = 50_000
