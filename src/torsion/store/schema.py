"""The store's tables, which are the same in both databases.

A record is stored whole, as MessagePack. A fact has its own column only if a query needs it.

- `objects` has the records that belong to no job, by kind and name. These include the settings of
  the server, the queues and the nodes.
- `jobs` has each job's changing state, and `specs` has what was submitted.
- `contents` has each distinct script and set of variables once, under its SHA-256.
- `sweep_rows` has the tables of sweeps, in blocks, and `sweep_claims` says who needs each table.
- `runs` has each attempt at a job or an element.
- `history` has one row for each event in a job's life.
- `totals` has sums over what has ended, for each job and period. See `model.totals`.
- `answers` has the replies to recent changes, so that a repeated request gets the same reply.
"""

from torsion.model.totals import Totals

FORMAT_VERSION = 4
# The `element` of a row that belongs to no array element. A key cannot contain NULL.
NO_ELEMENT = -1

# The values of `jobs.presence`, in the order in which a job passes through them.
LIVE = 2  # The job is unfinished, and the server holds it in memory.
LISTED = 1  # The job has finished, and listings may still show it.
UNLISTED = 0  # Only searches and queries of the history show the job.
BEING_DELETED = -1  # The job's rows are being deleted, some in each commit.
# Conditions on that column. To use the index `present_jobs`, a query must contain the first.
IS_LIVE_OR_LISTED = f"presence > {UNLISTED}"
IS_REMEMBERED = f"presence >= {UNLISTED}"

# The columns of `totals` that are copied from the job's record.
TOTALS_LABELS = {
    "user_name": "text",
    "group_name": "text",
    "account": "text",
    "queue": "text",
    "is_purged": "bool",
}
_TOTALS_SUMS = {
    name: "int8" if kind is int else "float8" for name, kind in Totals.__annotations__.items()
}
_TOTALS_UPDATES = [
    *(f"{name} = excluded.{name}" for name in TOTALS_LABELS),
    *(f"{name} = totals.{name} + excluded.{name}" for name in _TOTALS_SUMS),
]

# Each table's columns in order, with their types in PostgreSQL.
COLUMNS = {
    "objects": {"kind": "text", "name": "text", "record": "bytea"},
    "jobs": {
        "number": "int8",
        "presence": "int2",
        "queue": "text",
        "state": "text",
        "finished_at": "float8",
        "record": "bytea",
        "is_array": "bool",
    },
    "specs": {
        "number": "int8",
        "name": "text",
        "record": "bytea",
        "script": "bytea",
        "variables": "bytea",
    },
    "contents": {"digest": "bytea", "content": "bytea"},
    "sweep_rows": {
        "table_key": "bytea",
        "first_row": "int8",
        "value_count": "int8",
        "record": "bytea",
    },
    "sweep_claims": {
        "table_key": "bytea",
        "number": "int8",
        "needed_until": "float8",
        "fingerprint": "bytea",
    },
    "runs": {
        "number": "int8",
        "element": "int8",
        "attempt": "int8",
        "live": "bool",
        "record": "bytea",
    },
    "history": {
        "sequence": "int8",
        "at": "float8",
        "happening": "text",  # The event's `HistoryKind`.
        "number": "int8",
        "element": "int8",
        "attempt": "int8",
        "detail": "text",
    },
    "totals": {"period": "int8", "number": "int8", **TOTALS_LABELS, **_TOTALS_SUMS},
    "answers": {"requester": "text", "request_id": "bytea", "at": "float8", "answer": "bytea"},
}
# For each table, what an INSERT does if a row with the same key exists.
ON_CONFLICT = {
    "objects": "ON CONFLICT (kind, name) DO UPDATE SET record = excluded.record",
    "jobs": (
        "ON CONFLICT (number) DO UPDATE SET presence = excluded.presence,"
        " queue = excluded.queue, state = excluded.state, finished_at = excluded.finished_at,"
        " record = excluded.record"
    ),
    "runs": (
        "ON CONFLICT (number, element, attempt)"
        " DO UPDATE SET live = excluded.live, record = excluded.record"
    ),
    "specs": (
        "ON CONFLICT (number) DO UPDATE SET name = excluded.name,"
        " record = excluded.record, script = excluded.script, variables = excluded.variables"
    ),
    # Submitting the same script again repairs a damaged copy.
    "contents": (
        "ON CONFLICT (digest) DO UPDATE SET content = excluded.content"
        " WHERE contents.content <> excluded.content"
    ),
    "totals": f"ON CONFLICT (period, number) DO UPDATE SET {', '.join(_TOTALS_UPDATES)}",
    "sweep_rows": "ON CONFLICT (table_key, first_row) DO NOTHING",
    "sweep_claims": (
        "ON CONFLICT (table_key, number)"
        " DO UPDATE SET needed_until = excluded.needed_until, fingerprint = excluded.fingerprint"
    ),
}

# Format 4 added these tables. A backup of an older store may have them already.
_FORMAT_4_TABLES = ("sweep_rows", "sweep_claims", "totals")
SQLITE_FORMAT_4_TABLES = """
CREATE TABLE IF NOT EXISTS sweep_rows (
    table_key BLOB NOT NULL, first_row INTEGER NOT NULL, value_count INTEGER NOT NULL,
    record BLOB NOT NULL, UNIQUE (table_key, first_row)
);
CREATE TABLE IF NOT EXISTS sweep_claims (
    table_key BLOB NOT NULL, number INTEGER NOT NULL, needed_until REAL NOT NULL,
    fingerprint BLOB NOT NULL, UNIQUE (table_key, number)
);
CREATE INDEX IF NOT EXISTS claims_by_job ON sweep_claims (number);
CREATE INDEX IF NOT EXISTS claims_by_expiry ON sweep_claims (needed_until);
CREATE INDEX IF NOT EXISTS claims_by_fingerprint ON sweep_claims (fingerprint, number);

CREATE TABLE IF NOT EXISTS totals (
    period INTEGER NOT NULL, number INTEGER NOT NULL, user_name TEXT NOT NULL,
    group_name TEXT NOT NULL, account TEXT NOT NULL, queue TEXT NOT NULL,
    is_purged INTEGER NOT NULL, succeeded INTEGER NOT NULL, failed INTEGER NOT NULL,
    deleted INTEGER NOT NULL, started INTEGER NOT NULL, waited_s REAL NOT NULL,
    slot_s REAL NOT NULL, cpu_s REAL NOT NULL, gpu_s REAL NOT NULL, used_byte_s REAL NOT NULL,
    requested_byte_s REAL NOT NULL, UNIQUE (period, number)
);
CREATE INDEX IF NOT EXISTS totals_by_job ON totals (number);
"""

# The statements that create the tables in SQLite. PostgreSQL gets the same indexes.
SQLITE_TABLES = f"""
CREATE TABLE objects (
    kind TEXT, name TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, name)
) WITHOUT ROWID;

CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, presence INTEGER NOT NULL, queue TEXT NOT NULL,
    state TEXT NOT NULL, finished_at REAL, record BLOB NOT NULL, is_array INTEGER NOT NULL
);
CREATE INDEX present_jobs ON jobs (number) WHERE {IS_LIVE_OR_LISTED};
CREATE INDEX lingering_jobs ON jobs (finished_at) WHERE presence = {LISTED};
CREATE INDEX past_jobs ON jobs (finished_at) WHERE presence = {UNLISTED};
CREATE INDEX forgotten_jobs ON jobs (number) WHERE presence = {BEING_DELETED};

CREATE TABLE specs (
    number INTEGER PRIMARY KEY, name TEXT NOT NULL, record BLOB NOT NULL,
    script BLOB NOT NULL, variables BLOB NOT NULL
);
CREATE INDEX specs_by_script ON specs (script);
CREATE INDEX specs_by_variables ON specs (variables);
CREATE TABLE contents (digest BLOB PRIMARY KEY, content BLOB NOT NULL);

CREATE TABLE runs (
    number INTEGER, element INTEGER, attempt INTEGER, live INTEGER NOT NULL, record BLOB NOT NULL,
    PRIMARY KEY (number, element, attempt)
) WITHOUT ROWID;
CREATE INDEX live_runs ON runs (number) WHERE live;

-- Cursors hold sequence numbers, so a number must not be used again after its row is deleted.
CREATE TABLE history (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL, happening TEXT NOT NULL,
    number INTEGER NOT NULL, element INTEGER NOT NULL, attempt INTEGER, detail TEXT NOT NULL
);
CREATE INDEX history_by_job ON history (number);
CREATE INDEX history_by_element ON history (number, element);
CREATE INDEX mail_due ON history (sequence) WHERE happening = 'm';

CREATE TABLE answers (
    requester TEXT NOT NULL, request_id BLOB NOT NULL, at REAL NOT NULL, answer BLOB NOT NULL,
    UNIQUE (requester, request_id)
);
{SQLITE_FORMAT_4_TABLES}"""


def tables_of_format(version: int) -> list[str]:
    """Returns the tables that a store of that format is sure to have."""
    return [table for table in COLUMNS if version >= 4 or table not in _FORMAT_4_TABLES]


def describe_newer_format(title: str, version: int) -> str:
    """Returns the message that refuses a store that a later release has written."""
    return (
        f"{title} has format {version}, from a newer Torsion; this one reads up to {FORMAT_VERSION}"
    )


def placeholders(count: int) -> str:
    """Returns the SQL for a list of parameters, such as "?,?,?"."""
    return ",".join("?" * count)
