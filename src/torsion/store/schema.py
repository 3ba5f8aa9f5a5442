"""The tables. Records are MessagePack; a column exists only where a query needs it."""

FORMAT_VERSION = 4
# Stands for "not an array's element" in keys, which cannot be NULL.
NO_ELEMENT = -1

# By table and column: its type in PostgreSQL.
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
        **dict.fromkeys(("record", "script", "variables"), "bytea"),
    },
    "contents": {"digest": "bytea", "content": "bytea"},
    "runs": {
        **dict.fromkeys(("number", "element", "attempt"), "int8"),
        "live": "bool",
        "record": "bytea",
    },
    "history": {
        "sequence": "int8",
        "at": "float8",
        "happening": "text",
        "number": "int8",
        "element": "int8",
        "attempt": "int8",
        "detail": "text",
    },
    "answers": {"requester": "text", "request_id": "bytea", "at": "float8", "answer": "bytea"},
}
# What becomes of a row whose key is there already.
REPLACED = {
    "objects": "ON CONFLICT (kind, name) DO UPDATE SET record = excluded.record",
    "jobs": "ON CONFLICT (number) DO UPDATE SET presence = excluded.presence,"
    " queue = excluded.queue, state = excluded.state, finished_at = excluded.finished_at,"
    " record = excluded.record",
    "runs": "ON CONFLICT (number, element, attempt)"
    " DO UPDATE SET live = excluded.live, record = excluded.record",
    "specs": "ON CONFLICT (number) DO UPDATE SET name = excluded.name,"
    " record = excluded.record, script = excluded.script, variables = excluded.variables",
    # The same script, submitted again, mends a damaged copy.
    "contents": "ON CONFLICT (digest) DO UPDATE SET content = excluded.content"
    " WHERE contents.content <> excluded.content",
}

# For SQLite.
TABLES = """
CREATE TABLE objects (
    kind TEXT, name TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, name)
) WITHOUT ROWID;

-- presence: 2 while the server holds it in memory, 1 while it may still be listed, then 0,
-- and -1 while its rows are being deleted.
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, presence INTEGER NOT NULL, queue TEXT NOT NULL,
    state TEXT NOT NULL, finished_at REAL, record BLOB NOT NULL, is_array INTEGER NOT NULL
);
CREATE INDEX present_jobs ON jobs (number) WHERE presence > 0;
CREATE INDEX lingering_jobs ON jobs (finished_at) WHERE presence = 1;
CREATE INDEX past_jobs ON jobs (finished_at) WHERE presence = 0;
CREATE INDEX forgotten_jobs ON jobs (number) WHERE presence = -1;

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

-- Cursors point into this, so no sequence number may be used again after its row is deleted.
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
"""


def too_new(title: str, version: int) -> str:
    return (
        f"{title} has format {version}, from a newer Torsion; this one reads up to {FORMAT_VERSION}"
    )
