"""What clients ask of the server."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from torsion.model.bounds import Amount, Seconds, WholeSeconds
from torsion.model.scheduler_records import CredentialKind
from torsion.model.settings import Role

Count = Annotated[int, Meta(ge=0, le=2**62)]
Umask = Annotated[int, Meta(ge=0, le=0o777)]


class Envelope(Struct, array_like=True):
    version: int
    # Made by the client and kept over retries, so that a change is made once.
    request_id: Annotated[bytes, Meta(max_length=64)]
    request: Raw
    # An API token's secret, whose user then asks in place of the process. Empty for nobody at all.
    token: Annotated[bytes, Meta(max_length=256)] | None = None


class RequestMessage(Struct, forbid_unknown_fields=True):
    """Each subclass has a tag, which is sent and stored in place of its name. Never change one."""


class Options(RequestMessage, kw_only=True, tag="options"):
    """What both qsub and qalter can set, as the user wrote it. None leaves it as it is.

    Paths are absolute, and one that ends in `/` is a folder.
    """

    account: str | None = None
    project: str | None = None
    resources: dict[str, str] = {}
    extensions: str | None = None
    variables: dict[bytes, bytes] = {}
    output_path: bytes | None = None
    error_path: bytes | None = None
    output_host: str = ""
    error_host: str = ""
    join: Literal["n", "oe", "eo"] | None = None
    keep: Annotated[str, Meta(pattern=r"^[oedn]{1,3}\Z")] | None = None
    shell: bytes | None = None
    rerunnable: bool | None = None
    exclusive: bool | None = None
    fault_tolerant: bool | None = None
    depend: str | None = None
    not_before: WholeSeconds | None = None
    priority: Annotated[int, Meta(ge=-1024, le=1023)] | None = None
    kill_delay: WholeSeconds | None = None
    mail_points: Annotated[str, Meta(pattern=r"^[abefjnp]{1,7}\Z")] | None = None
    mail_users: list[str] | None = None
    checkpoint: str | None = None
    group_list: str | None = None
    user_list: str | None = None
    umask: Umask | None = None
    # Each is (path on the node, host, path there).
    stage_in: list[tuple[bytes, str, bytes]] | None = None
    stage_out: list[tuple[bytes, str, bytes]] | None = None


class Submit(Options, tag="submit"):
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
    from_msub: bool = False
    filtered: bool = False  # The script has been through a submit filter.


class SubmitMany(RequestMessage, tag="submitmany"):
    """Each is accepted or refused by itself."""

    jobs: Annotated[list[Submit], Meta(max_length=1000)]
    # It comes back in the reply, which shows whether a stored answer was for these same jobs.
    fingerprint: Annotated[bytes, Meta(max_length=64)] = b""


class Alter(Options, tag="alter"):
    jobs: list[str]
    name: str | None = None
    holds: str | None = None
    slot_limit: str | None = None
    checkpoint_name: str | None = None
    restart_status: Annotated[str, Meta(max_length=1024)] | None = None
    elements: str | None = None
    host_filter: str = ""  # The submit filter of the caller's host, if that has one of its own.
    approved: frozenset[bytes] = frozenset()  # The digests of the proposals that have passed it.


class BulkChange(RequestMessage, kw_only=True, tag="sweeping"):
    """A change that can be made to many jobs without naming them."""

    everything: bool = False  # Also to all of the caller's own jobs that it applies to.
    all_users: bool = False  # With `everything`, to other users' too. It is for operators.


class Delete(BulkChange, tag="delete"):
    jobs: list[str]
    elements: str | None = None
    purge: bool = False
    kill_delay: WholeSeconds | None = None
    message: Annotated[str, Meta(max_length=1024)] = ""
    running_only: bool = False  # Jobs and elements that wait are kept.


class Hold(BulkChange, tag="hold"):
    jobs: list[str]
    kinds: str = "u"
    elements: str | None = None
    release: bool = False


class Signal(BulkChange, tag="signal"):
    jobs: list[str]
    signal: str = "TERM"
    elements: str | None = None


class Checkpoint(RequestMessage, tag="checkpoint"):
    jobs: list[str]
    elements: str | None = None


class Rerun(BulkChange, tag="rerun"):
    jobs: list[str]
    force: bool = False  # Without waiting for its nodes to confirm the kill.
    elements: str | None = None


class RunNow(RequestMessage, tag="runnow"):
    jobs: list[str]
    hosts: str = ""
    elements: str | None = None


class Move(RequestMessage, tag="move"):
    jobs: list[str]
    destination: str
    elements: str | None = None
    host_filter: str = ""  # These two are as in Alter.
    approved: frozenset[bytes] = frozenset()


class SetPriority(RequestMessage, tag="prioritise"):
    """Puts jobs above all whose priority is worked out. 0 undoes that."""

    jobs: list[str]
    priority: Annotated[int, Meta(ge=0, le=10**6)]
    elements: str | None = None


class ReleaseHolds(BulkChange, tag="release"):
    """Holds by their letters, and `d` for a deferral. Empty for all that the caller may release.

    With `everything`, user holds stay unless they are named.
    """

    jobs: list[str]
    kinds: Annotated[str, Meta(pattern=r"^[soud]*\Z")] = ""
    elements: str | None = None


class Configure(RequestMessage, tag="configure"):
    """The scheduler's policy. `text` is a whole maui.cfg, one of its lines, a name or a preset."""

    verb: Literal["load", "set", "unset", "reset"]
    text: Annotated[str, Meta(max_length=2**22)]
    source: Annotated[str, Meta(max_length=4096)] = ""
    trial: bool = False  # Only say what would happen.


class Reserve(RequestMessage, tag="reserve"):
    """`hosts` are patterns. With `tasks`, only so many of those that match are taken."""

    hosts: list[str]
    name: str = ""
    start: WholeSeconds | None = None
    end: WholeSeconds | None = None
    duration_s: WholeSeconds | None = None
    tasks: Count = 0
    features: list[str] = []
    slots: Count = 0
    access: dict[CredentialKind, list[str]] = {}
    by_name: bool = False


class Unreserve(RequestMessage, tag="unreserve"):
    name: str


class Swap(RequestMessage, tag="swap"):
    """Two jobs' places in line."""

    jobs: Annotated[list[str], Meta(min_length=2, max_length=2)]


class Backup(RequestMessage, tag="backup"):
    """As Wait, for a copy of a store on SQLite, which only its server can read."""

    path: bytes


class Terminate(RequestMessage, tag="terminate"):
    pass


class Manage(RequestMessage, tag="manage"):
    """One of qmgr's changing commands. Each assignment is (attribute, operator, value)."""

    verb: Literal["create", "delete", "set", "unset"]
    kind: Literal["server", "queue", "node"]
    names: list[str] = []
    assignments: list[tuple[str, str, str]] = []


class Import(RequestMessage, tag="import"):
    """A TORQUE site's settings. Each step comes with its place in the site's files."""

    steps: list[tuple[str, Manage]] = []
    policy: Configure | None = None
    next_job_number: Annotated[int, Meta(ge=0, le=10**17)] = 0
    # By user, group, account and queue: each hour's start, and the slot-seconds used in it.
    usage: list[tuple[tuple[str, str, str, str], list[tuple[WholeSeconds, Amount]]]] = []
    trial: bool = False  # Only say what would happen.


class MakeToken(RequestMessage, tag="maketoken"):
    """The client makes the secret, so that the server never has it until it is used."""

    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    role: Role = Role.ANY
    names: Annotated[str, Meta(max_length=1024)] = "*"
    rejoin: bool = False
    uses: Count | None = 1
    lifetime_s: WholeSeconds | None = 3600


class RevokeToken(RequestMessage, tag="revoketoken"):
    name: str


class RetireStandby(RequestMessage, tag="retirestandby"):
    name: Annotated[str, Meta(max_length=256)]  # Its host's name, one of its addresses, or its id.


class ListTokens(RequestMessage, tag="listtokens"):
    pass


class MakeApiToken(RequestMessage, tag="makeapitoken"):
    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    lifetime_s: Annotated[int, Meta(ge=1, le=10**9)]
    label: Annotated[str, Meta(max_length=200)] = ""


class RevokeApiToken(RequestMessage, tag="revokeapitoken"):
    name: str


class SearchJobs(RequestMessage, tag="search"):
    """One page of all remembered jobs, newest first. The fields are those of a store's Sieve."""

    text: Annotated[str, Meta(max_length=1024)] = ""
    states: str = ""
    user: str = ""
    queue: str = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 200
    resume: Count | None = None  # The highest number to look at.


class ListJobs(RequestMessage, tag="listjobs"):
    """One page of a listing. `target` is a job, a queue, or empty for all."""

    target: str = ""
    layout: Literal[
        "brief", "alternate", "full", "document", "schedule", "diagnosis", "facts", "script"
    ] = "brief"
    elements: bool = False
    resume: tuple[Count, Count] = (0, 0)
    users: list[str] = []  # Each is USER or USER@HOST. Empty for all.
    states: str = ""  # Empty for all.
    executing: bool = False  # Only those in execution queues.
    history: bool = False  # Also those that are no longer listed.
    pro: bool = False  # In PBS Pro's words.
    groups: list[str] = []  # Each of these is empty for all.
    accounts: list[str] = []
    name: str = ""  # A pattern, as the shell's.
    ended_after: Seconds = 0  # With either, only those that have ended.
    ended_before: Seconds = 0
    nodes: list[str] = []  # Only those that ran on one of these.
    fold: bool = False  # With `elements`, one row for many alike elements of a huge array.
    with_place: bool = False  # Each row starts with the job's place in line.


class GetJobHistory(RequestMessage, tag="trace"):
    """One page of a job's history."""

    job: str
    resume: Count = 0


class ExplainJob(RequestMessage, tag="explain"):
    job: str


class FollowEvents(RequestMessage, tag="follow"):
    """The events after that one. As Wait, it is answered when there are some, or in seconds."""

    after: Count | None = None  # None only asks where the history now ends.
    job: str = ""


class GetClusterInfo(RequestMessage, tag="inquire"):
    """One page of lines of torsion.protocol.api_types."""

    topic: Literal[
        "findings", "nodes", "summary", "trend", "schedule", "self", "api_tokens", "servers"
    ]
    resume: Count = 0
    name: str = ""  # With "nodes", only this one.


class GetAttributes(RequestMessage, tag="describe"):
    kind: Literal["server", "queue", "node", "login"]
    names: list[str] = []
    attributes: list[str] = []  # Empty for all.
    resume: str | None = None  # With no names, one page of the nodes from this name on.


class GetSchedulerStatus(RequestMessage, tag="survey"):
    """One page of what the scheduler knows. Its lines are those of torsion.protocol.maui_types."""

    topic: Literal["settings", "nodes", "totals", "reservations", "fairshare", "windows"]
    names: list[str] = []  # Of nodes. Empty for all.
    resume: Count = 0
    # Whom the backfill windows are for, if not for the caller.
    asker: dict[CredentialKind, str] = {}
    with_queues: bool = True  # Without it, nodes do not name their queues.


class WaitForJob(RequestMessage, tag="wait"):
    """Answered when the job is complete, or after some seconds to show that the server lives."""

    job: str


class WaitForRunChange(RequestMessage, tag="await"):
    """As Wait, for a run's checkpoint of that number, or else for that turn of its suspension."""

    job: str
    attempt: Count
    checkpoint: Count = 0
    turn: Count = 0


class AttachToJob(RequestMessage, tag="reach"):
    """Asks to be put through to a running job on one of its nodes, or to its terminal."""

    job: str
    session: Annotated[bytes, Meta(max_length=64)]
    attempt: int | None = None
    node: str = ""  # Empty for the first.
    terminal: tuple[Count, Count] | None = None


class TransferFiles(RequestMessage, tag="send"):
    """A run's first node asks to be put through to a courier on a host that has its files."""

    job: str
    attempt: int
    node: str
    host: str


class ReadOutput(RequestMessage, tag="read"):
    """Asks for a courier that can read a job's output: in its node's spool, or where it goes."""

    job: str
    stream: Literal["o", "e"]
    spooled: bool


class Momctl(RequestMessage, tag="inspect"):
    """momctl's request to a host's pbs_mom. `subject` is the attribute or the job."""

    host: str
    action: Literal["diagnose", "query", "cycle", "clear", "checkup"] = "diagnose"
    level: Count = 0
    subject: str = ""


class AcceptAttach(RequestMessage, tag="pickup"):
    """The other end's answer to a Reach or a Send."""

    ticket: bytes
    failure: str = ""


JobChange = (
    Alter | Delete | Hold | Signal | Checkpoint | Rerun | RunNow | Move | SetPriority | ReleaseHolds
)
Change = (
    Submit
    | SubmitMany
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
    | FollowEvents
    | GetClusterInfo
    | SearchJobs
)
Call = AttachToJob | TransferFiles | ReadOutput | Momctl | AcceptAttach
Request = Change | Query | Call
