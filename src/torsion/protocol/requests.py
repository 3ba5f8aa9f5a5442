"""The requests that clients send to the server. Each gets one reply from `replies`.

A client is a command, a program that uses the Python API, the web process or a shepherd. Most
clients send a dictionary, with the message's tag under "type", because msgspec is slow to import.
The names of the fields are therefore part of the protocol.

Several fields mean the same wherever they appear:

- `jobs` and `job` are job ids as the user typed them.
- `elements` limits a change to some of an array's elements, written as for `qsub -t`.
- `resume` says where a page starts. The client copies it from the reply with the previous page.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from torsion.model.bounds import Amount, Seconds, WholeSeconds
from torsion.model.job import PlainOptions, Umask
from torsion.model.outcome_kind import OutcomeKind
from torsion.model.scheduler_records import CredentialKind
from torsion.model.settings import Role
from torsion.model.sweep import Sweep

Count = Annotated[int, Meta(ge=0, le=2**62)]
Index = Annotated[int, Meta(ge=0, le=2**31)]
IndexSpans = list[tuple[Index, Index]]  # Each is a first index, and the index after the last.
Block = Annotated[bytes, Meta(max_length=2**21)]


class Envelope(Struct, array_like=True):
    """The wrapper in which a client sends every request."""

    version: int  # The oldest protocol version that can carry the request.
    # The client makes this id and repeats it in every retry, so that a change is made only once.
    request_id: Annotated[bytes, Meta(max_length=64)]
    request: Raw  # A `Request`. It is decoded only after the version has been checked.
    # An API token's secret. The request is then made as the token's user, not as the user of the
    # sending process. With an empty token, the request is made as no user at all.
    token: Annotated[bytes, Meta(max_length=256)] | None = None


class RequestMessage(Struct, forbid_unknown_fields=True):
    """The base class of requests and replies, which are encoded by field name.

    Each subclass has a tag, which is sent and stored in place of its name. Never change a tag.
    """


class Options(PlainOptions, RequestMessage, kw_only=True, tag="options"):
    """What both qsub and qalter can set, as the user wrote it. None leaves a value as it is.

    Paths are absolute, and one that ends in `/` is a directory. `torsion.pbs.job_messages` turns
    these messages into typed requests.
    """

    resources: dict[str, str] = {}
    extensions: str | None = None
    variables: dict[bytes, bytes] = {}
    output_path: bytes | None = None
    error_path: bytes | None = None
    output_host: str = ""
    error_host: str = ""
    join: Literal["n", "oe", "eo"] | None = None
    keep: Annotated[str, Meta(pattern=r"^[oedn]{1,3}\Z")] | None = None
    depend: str | None = None
    mail_points: Annotated[str, Meta(pattern=r"^[abefjnp]{1,7}\Z")] | None = None
    mail_users: list[str] | None = None
    checkpoint: str | None = None
    group_list: str | None = None
    user_list: str | None = None
    # Each is the path on the node, another host, and the path on that host.
    stage_in: list[tuple[bytes, str, bytes]] | None = None
    stage_out: list[tuple[bytes, str, bytes]] | None = None


class Submit(Options, tag="submit"):
    """Submits one job or array."""

    script: bytes
    name: str
    work_dir: bytes
    inherited_umask: Umask = 0o077
    destination: str = ""
    exported: dict[bytes, bytes] = {}  # The whole environment, which `variables` overrides.
    start_dir: bytes = b""
    arguments: tuple[bytes, ...] = ()
    held: bool = False
    array: str | None = None
    submit_args: str = ""
    interactive: bool = False
    forwards_x11: bool = False
    job_type: str = ""
    moab_variables: bool = field(name="from_msub", default=False)
    filtered: bool = False  # The script has been through a submit filter.
    is_command: bool = False  # It has no script. Its `arguments` are a program and its arguments.
    sweep: Sweep | None = None  # Its `table` is the name that the rows were uploaded under.
    skipped: IndexSpans = []  # The elements to leave out, because they have succeeded before.


class UploadRows(RequestMessage, tag="uploadrows"):
    """`torsion run` sends a part of a sweep's table, before it submits the sweep."""

    table: Annotated[bytes, Meta(max_length=32)]  # A random name that the client has made.
    # Each is the number of a row, and the values from that row on, each followed by a NUL.
    blocks: Annotated[list[tuple[Index, Block]], Meta(max_length=64)]


class Resubmit(Options, tag="resubmit"):
    """`torsion rerun` asks for a new job that is made from a stored one, with these changes."""

    job: str  # It may name some of an array's elements.
    failed_only: bool = False
    # Only what a failed dependency ended, and what no other rerun has taken care of since.
    aborted_only: bool = False
    skipped: IndexSpans = []
    name: str | None = None
    destination: str = ""
    slot_limit: Count | None = None
    held: bool = False
    host_filter: str = ""  # The submit filter of the caller's host, if that host has its own.
    approved: frozenset[bytes] = frozenset()  # The digests of the jobs that the filter accepts.


class SubmitMany(RequestMessage, tag="submitmany"):
    """Submits several jobs, each of which is accepted or refused by itself."""

    jobs: Annotated[list[Submit], Meta(max_length=1000)]
    # The reply repeats it, which shows whether a stored answer was for these same jobs.
    fingerprint: Annotated[bytes, Meta(max_length=64)] = b""


class Alter(Options, tag="alter"):
    """Changes the options of existing jobs."""

    jobs: list[str]
    name: str | None = None
    holds: str | None = None
    slot_limit: str | None = None
    checkpoint_name: str | None = None
    restart_status: Annotated[str, Meta(max_length=1024)] | None = None
    elements: str | None = None
    host_filter: str = ""  # The submit filter of the caller's host, if that host has its own.
    approved: frozenset[bytes] = frozenset()  # The digests of the changes that the filter accepts.


class BulkChange(RequestMessage, kw_only=True, tag="sweeping"):
    """The base class of changes that can apply to many jobs without naming them."""

    everything: bool = False  # Also change each of the caller's jobs to which the change applies.
    all_users: bool = False  # With `everything`, change other users' jobs too. For operators only.


class Delete(BulkChange, tag="delete"):
    """`qdel` or `canceljob` asks the server to delete jobs."""

    jobs: list[str]
    elements: str | None = None
    purge: bool = False  # Remove the jobs without waiting for their nodes, as `qdel -p` does.
    kill_delay: WholeSeconds | None = None  # The time between SIGTERM and SIGKILL.
    message: Annotated[str, Meta(max_length=1024)] = ""  # The caller's reason for the deletion.
    running_only: bool = False  # Keep the jobs and elements that are waiting.


class Hold(BulkChange, tag="hold"):
    """`qhold` or `sethold` asks the server to hold jobs, or `qrls` asks it to release them."""

    jobs: list[str]
    kinds: str = "u"  # The holds' letters: `u` for user, `o` for operator and `s` for system.
    elements: str | None = None
    release: bool = False  # Remove the holds instead of setting them.


class Signal(BulkChange, tag="signal"):
    """`qsig` asks the server to signal running jobs, or to suspend or resume them."""

    jobs: list[str]
    signal: str = "TERM"
    elements: str | None = None


class Checkpoint(RequestMessage, tag="checkpoint"):
    """`qchkpt` asks the server to checkpoint running jobs."""

    jobs: list[str]
    elements: str | None = None


class Rerun(BulkChange, tag="rerun"):
    """`qrerun` asks the server to stop running jobs and queue them again."""

    jobs: list[str]
    force: bool = False  # Requeue a job without waiting for its nodes to confirm the kill.
    elements: str | None = None


class RunNow(RequestMessage, tag="runnow"):
    """`qrun` asks the server to start waiting jobs at once."""

    jobs: list[str]
    hosts: str = ""  # The nodes to run on. If this is empty, the server chooses them.
    elements: str | None = None


class Move(RequestMessage, tag="move"):
    """`qmove` asks the server to move jobs to another queue."""

    jobs: list[str]
    destination: str
    elements: str | None = None
    host_filter: str = ""  # The submit filter of the caller's host, if that host has its own.
    approved: frozenset[bytes] = frozenset()  # The digests of the changes that passed the filter.


class SetPriority(RequestMessage, tag="prioritise"):
    """`setspri` asks the server to rank jobs above all jobs whose priority is calculated."""

    jobs: list[str]
    priority: Annotated[int, Meta(ge=0, le=10**6)]  # 0 restores the calculated priority.
    elements: str | None = None


class ReleaseHolds(BulkChange, tag="release"):
    """`releasehold` asks the server to release jobs' holds and deferrals.

    With `everything`, user holds stay unless `kinds` names them.
    """

    jobs: list[str]
    # The holds' letters, and `d` for a deferral. Empty means all that the caller may release.
    kinds: Annotated[str, Meta(pattern=r"^[soud]*\Z")] = ""
    elements: str | None = None


class Configure(RequestMessage, tag="configure"):
    """`torsion policy` or `changeparam` asks the server to change the scheduler's policy."""

    verb: Literal["load", "set", "unset", "reset"]
    # A whole maui.cfg to load, one line to set, a name to unset, or the preset to reset to.
    text: Annotated[str, Meta(max_length=2**22)]
    source: Annotated[str, Meta(max_length=4096)] = ""  # The name of the file that is loaded.
    trial: bool = False  # Report what would happen, and change nothing.


class Reserve(RequestMessage, tag="reserve"):
    """`setres` asks the server to reserve nodes for a period."""

    hosts: list[str]  # Patterns that match the nodes' names.
    name: str = ""
    start: WholeSeconds | None = None
    end: WholeSeconds | None = None
    duration_s: WholeSeconds | None = None
    tasks: Count = 0  # Reserve only this many tasks on the matching nodes. 0 takes every node.
    features: list[str] = []  # Take only nodes that have all of these features.
    slots: Count = 0  # The slots in each task. 0 means a whole node.
    access: dict[CredentialKind, list[str]] = {}  # Whose jobs may use the reservation.
    by_name: bool = False  # Only jobs that ask for the reservation by name may use it.


class Unreserve(RequestMessage, tag="unreserve"):
    """`releaseres` asks the server to end a reservation."""

    name: str


class Swap(RequestMessage, tag="swap"):
    """`qorder` asks the server to exchange two jobs' places in the queue."""

    jobs: Annotated[list[str], Meta(min_length=2, max_length=2)]


class Backup(RequestMessage, tag="backup"):
    """`torsion backup` asks the server to copy its SQLite store, which no other process can read.

    The client repeats the request until the `WaitResult` says that the copy is complete.
    """

    path: bytes  # Where the server writes the copy.


class Terminate(RequestMessage, tag="terminate"):
    """`qterm` asks the server to shut down."""


class Manage(RequestMessage, tag="manage"):
    """`qmgr`, or a command such as `pbsnodes`, asks to change the server, queues or nodes."""

    verb: Literal["create", "delete", "set", "unset"]
    kind: Literal["server", "queue", "node"]
    names: list[str] = []
    assignments: list[tuple[str, str, str]] = []  # Each is (attribute, operator, value).


class Import(RequestMessage, tag="import"):
    """`torsion import` asks the server to take over a TORQUE site's settings and past usage."""

    # Each change comes with its place in the site's files, for use in messages.
    steps: list[tuple[str, Manage]] = []
    policy: Configure | None = None
    next_job_number: Annotated[int, Meta(ge=0, le=10**17)] = 0
    # Each entry has a (user, group, account, queue), and a list of the hours in which those ran
    # jobs. An hour is its start time and the slot-seconds that were used in it.
    usage: list[tuple[tuple[str, str, str, str], list[tuple[WholeSeconds, Amount]]]] = []
    trial: bool = False  # Report what would happen, and change nothing.


class MakeToken(RequestMessage, tag="maketoken"):
    """`torsion token` asks the server to accept a new join token.

    The client makes the secret, so that the server does not see it until a host uses it.
    """

    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]  # The SHA-256 of the secret.
    role: Role = Role.ANY  # The kind of host that may join with the token.
    names: Annotated[str, Meta(max_length=1024)] = "*"  # A pattern that a host's name must match.
    rejoin: bool = False  # A host may take the name of a host that has joined before.
    uses: Count | None = 1  # None means no limit.
    lifetime_s: WholeSeconds | None = 3600  # None means no limit.


class RevokeToken(RequestMessage, tag="revoketoken"):
    """`torsion token` asks the server to revoke a join token."""

    name: str


class RetireStandby(RequestMessage, tag="retirestandby"):
    """An admin asks the server to stop trusting a standby server."""

    name: Annotated[str, Meta(max_length=256)]  # The standby's host name, address or id.


class ListTokens(RequestMessage, tag="listtokens"):
    """`torsion token` asks for the usable join tokens, and for what a new token must contain."""


class MakeApiToken(RequestMessage, tag="makeapitoken"):
    """A user asks the server to accept a new API token, whose secret the client has made."""

    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]  # The SHA-256 of the secret.
    lifetime_s: Annotated[int, Meta(ge=1, le=10**9)]
    label: Annotated[str, Meta(max_length=200)] = ""


class RevokeApiToken(RequestMessage, tag="revokeapitoken"):
    """A user asks the server to revoke an API token."""

    name: str


class SearchJobs(RequestMessage, tag="search"):
    """The Python API asks for one page of the jobs that the server remembers, newest first.

    An empty filter matches every job.
    """

    # Part of a job's name, or a whole user name, account, node name or job number.
    text: Annotated[str, Meta(max_length=1024)] = ""
    states: str = ""  # The letters of the states to include.
    user: str = ""
    queue: str = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 200
    resume: Count | None = None  # The highest job number to look at.
    resume_index: Count = 0  # The lowest index to look at in that job.
    node: str = ""
    outcomes: list[OutcomeKind] = []
    ended_after: Seconds = 0
    elements: bool = False  # Test each element of an array, and not the array as a whole.


class MapArray(RequestMessage, tag="maparray"):
    """The Python API asks for the states of an array's elements, as `api_types.MapCell` records."""

    job: str


class ListTotals(RequestMessage, tag="totals"):
    """The Python API asks for one page of the stored sums over the jobs that have ended."""

    # Both times are starts of periods. See `model.totals`.
    since: Count
    until: Count
    from_number: Count = 0  # The lowest job number to look at in the first period.


class GetCapacity(RequestMessage, tag="capacity"):
    """The Python API asks how much the cluster could have done between two times."""

    since: Seconds
    until: Seconds


class ListJobs(RequestMessage, tag="listjobs"):
    """`qstat`, `showq` or another client asks for one page of a job listing.

    An empty filter matches every job.
    """

    target: str = ""  # A job's id or a queue's name.
    # Which fields each row has. `replies.JobPage` describes the layouts.
    layout: Literal[
        "brief", "alternate", "full", "document", "schedule", "diagnosis", "facts", "script"
    ] = "brief"
    elements: bool = False  # List each element of an array.
    resume: tuple[Count, Count] = (0, 0)
    users: list[str] = []  # Each is USER or USER@HOST.
    states: str = ""  # The letters of the states to include.
    executing: bool = False  # List only jobs in execution queues.
    history: bool = False  # Also list jobs that ended too long ago for the ordinary listing.
    pro: bool = False  # Use PBS Pro's words instead of TORQUE's.
    groups: list[str] = []
    accounts: list[str] = []
    name: str = ""  # A shell-style pattern for the job's name.
    # If either of these two is set, only jobs that have ended are listed.
    ended_after: Seconds = 0
    ended_before: Seconds = 0
    nodes: list[str] = []  # List only jobs that ran on one of these nodes.
    fold: bool = False  # With `elements`, give one row for many similar elements of a huge array.
    outcomes: list[OutcomeKind] = []
    with_place: bool = False  # Start each row with the job's place in the queue.


class GetJobHistory(RequestMessage, tag="trace"):
    """`tracejob` asks for one page of a job's history."""

    job: str
    resume: Count = 0


class ExplainJob(RequestMessage, tag="explain"):
    """`torsion why` asks why a job is in its present state, and what its owner can do."""

    job: str


class DescribeJob(RequestMessage, tag="describejob"):
    """`torsion show` asks what a job requested, and how it relates to other jobs."""

    job: str


class ListResults(RequestMessage, tag="listresults"):
    """The Python API asks for one page of the results of those elements that have had a run."""

    job: str  # An array, or some of its elements.
    failed_only: bool = False
    stream: Literal["o", "e"] | None = None  # Also say where each element has this stream.
    resume: Count = 0  # The lowest index.


class ListRows(RequestMessage, tag="listrows"):
    """`--resume` asks for one page of a sweep's table, and which of those rows have succeeded."""

    job: str
    resume: Count = 0  # The lowest index.


class FindSweeps(RequestMessage, tag="findsweeps"):
    """`--resume` asks for the ids of the caller's sweeps that have this command and directory."""

    arguments: tuple[bytes, ...] = ()
    start_dir: bytes = b""
    like: str = ""  # If this is set, they are the command and directory of that job.
    resume: Count = 0  # The lowest job number.


class FollowEvents(RequestMessage, tag="follow"):
    """The Python API asks for the history events that follow a given event.

    The server replies as soon as there are any, or after a few seconds to show that it is alive.
    """

    after: Count | None = None  # An event's sequence number. None asks only where the history ends.
    job: str = ""  # If this is set, only that job's events are sent.


class GetClusterInfo(RequestMessage, tag="inquire"):
    """The Python API or a `torsion` command asks for one page of records from `api_types`."""

    topic: Literal[
        "findings",
        "nodes",
        "node",
        "counts",
        "summary",
        "trend",
        "schedule",
        "self",
        "api_tokens",
        "servers",
    ]
    resume: Count = 0
    name: str = ""  # With the topic "node" or "nodes", describe only this node.


class GetAttributes(RequestMessage, tag="describe"):
    """`qmgr`, `pbsnodes` or `qstat` asks for the attributes of the server, queues or hosts."""

    kind: Literal["server", "queue", "node", "login"]  # A "login" host only submits jobs.
    names: list[str] = []  # Empty means every object of that kind.
    attributes: list[str] = []  # Empty means every attribute.
    resume: str | None = None  # With no `names`, send one page of the nodes from this name on.


class GetSchedulerStatus(RequestMessage, tag="survey"):
    """One of Maui's commands asks for one page of records from `maui_types`."""

    topic: Literal["settings", "nodes", "totals", "reservations", "fairshare", "windows"]
    names: list[str] = []  # The nodes to describe. Empty means every node.
    resume: Count = 0
    # The credentials to find backfill windows for, where they are not the caller's own.
    asker: dict[CredentialKind, str] = {}
    with_queues: bool = True  # Whether each node's record lists its queues.


class WaitForJob(RequestMessage, tag="wait"):
    """A client asks to be told when a job is complete.

    If the job goes on, the server replies after a few seconds to show that it is alive, and the
    client asks again.
    """

    job: str


class WaitForRunChange(RequestMessage, tag="await"):
    """`qhold`, `qchkpt` or `qsig` asks to be told when the nodes have carried out its request.

    The client takes this request from `Done.pending`, and repeats it as it would `WaitForJob`.
    """

    job: str
    attempt: Count  # Which run of the job is meant.
    # The number of the checkpoint to wait for, or 0 to wait for `suspension_serial`.
    checkpoint: Count = 0
    # Which suspension or resumption to wait for. They are numbered together.
    suspension_serial: Count = field(name="turn", default=0)


class AttachToJob(RequestMessage, tag="reach"):
    """`pbsdsh`, `pbs_tmrsh` or `qsub -I` asks for a stream to a running job's task server."""

    job: str
    # The client makes this id, and repeats it to reach the same task server after a break.
    session: Annotated[bytes, Meta(max_length=64)]
    attempt: int | None = None  # Which run of the job is meant. None means the current run.
    node: str = ""  # Empty means the job's first node.
    terminal: tuple[Count, Count] | None = None  # Rows and columns, to get the job's terminal.


class TransferFiles(RequestMessage, tag="send"):
    """A shepherd asks for a stream to a transfer server on a host that has its job's files."""

    job: str
    attempt: int  # Which run of the job is meant.
    node: str  # The shepherd's own node, which is the run's first.
    host: str  # The host that has the files or is to receive them.


class ReadOutput(RequestMessage, tag="read"):
    """`torsion logs` or the Python API asks for a transfer server that reads a job's output."""

    job: str
    stream: Literal["o", "e"]  # Standard output or standard error.
    spooled: bool  # Read the file in the node's spool, and not the file at its destination.


class Momctl(RequestMessage, tag="inspect"):
    """`momctl` or `torsion doctor` asks the server to pass a request to a host's pbs_mom."""

    host: str
    action: Literal["diagnose", "query", "cycle", "clear", "checkup"] = "diagnose"
    level: Count = 0  # How much detail to give.
    subject: str = ""  # The attribute to query, or the job to clear.


class AcceptAttach(RequestMessage, tag="pickup"):
    """A task server or transfer server asks to be connected to the client that waits for it."""

    ticket: bytes  # From the server's `AttachRun` or `StartTransferServer`.
    failure: str = ""  # If this is set, it says why the client cannot be served.


# The changes that apply to a list of existing jobs, one job at a time.
JobChange = (
    Alter | Delete | Hold | Signal | Checkpoint | Rerun | RunNow | Move | SetPriority | ReleaseHolds
)
# The requests that go through the rules, and are committed before they are answered.
Change = (
    Submit
    | SubmitMany
    | UploadRows
    | Resubmit
    | JobChange
    | Swap
    | Manage
    | MakeToken
    | RevokeToken
    | RetireStandby
    | MakeApiToken
    | RevokeApiToken
    | Configure
    | Import
    | Reserve
    | Unreserve
)
# The requests that change nothing in the store.
Query = (
    ListJobs
    | ListTokens
    | GetAttributes
    | WaitForJob
    | WaitForRunChange
    | GetJobHistory
    | GetSchedulerStatus
    | Terminate
    | Backup
    | ExplainJob
    | DescribeJob
    | ListResults
    | ListRows
    | FindSweeps
    | FollowEvents
    | GetClusterInfo
    | SearchJobs
    | MapArray
    | ListTotals
    | GetCapacity
)
# The requests that need a process on another host, which the stream broker handles.
BrokeredRequest = AttachToJob | TransferFiles | ReadOutput | Momctl | AcceptAttach
Request = Change | Query | BrokeredRequest
