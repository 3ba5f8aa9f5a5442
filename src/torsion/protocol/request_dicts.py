"""The requests of `torsion.protocol.requests` as plain dictionaries, for mypy to check.

Clients and shepherds send dictionaries, because importing msgspec would triple a command's start-up
time. They import this module only under `TYPE_CHECKING`, so it costs nothing when they run.

Each class mirrors the Struct with the same tag, which documents the fields. A unit test keeps the
two in step. A job's submission and alteration are not here: see `Session.ask_unchecked`.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, Required, TypedDict

CredentialKind = Literal["user", "group", "account", "class", "qos"]
JobLayout = Literal[
    "brief", "alternate", "full", "document", "schedule", "diagnosis", "facts", "script"
]
ClusterTopic = Literal[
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
Outcome = Literal["succeeded", "failed", "deleted"]
SchedulerTopic = Literal["settings", "nodes", "totals", "reservations", "fairshare", "windows"]
MomctlAction = Literal["diagnose", "query", "cycle", "clear", "checkup"]


# Changes to jobs.


class SubmitManyDict(TypedDict):
    type: Literal["submitmany"]
    jobs: Sequence[Mapping[str, object]]
    fingerprint: NotRequired[bytes]


class UploadRowsDict(TypedDict):
    type: Literal["uploadrows"]
    table: bytes
    blocks: Sequence[tuple[int, bytes]]


class JobSelection(TypedDict, total=False):
    """The fields that say which jobs a bulk change is for."""

    jobs: Required[Sequence[str]]
    elements: str | None
    everything: bool
    all_users: bool


class DeleteDict(JobSelection, total=False):
    type: Required[Literal["delete"]]
    purge: bool
    kill_delay: int | None
    message: str
    running_only: bool


class HoldDict(JobSelection, total=False):
    type: Required[Literal["hold"]]
    kinds: str
    release: bool


class SignalDict(JobSelection, total=False):
    type: Required[Literal["signal"]]
    signal: str


class RerunDict(JobSelection, total=False):
    type: Required[Literal["rerun"]]
    force: bool


class ReleaseHoldsDict(JobSelection, total=False):
    type: Required[Literal["release"]]
    kinds: str


class CheckpointDict(TypedDict):
    type: Literal["checkpoint"]
    jobs: Sequence[str]
    elements: NotRequired[str | None]


class RunNowDict(TypedDict):
    type: Literal["runnow"]
    jobs: Sequence[str]
    hosts: NotRequired[str]
    elements: NotRequired[str | None]


class MoveDict(TypedDict):
    type: Literal["move"]
    jobs: Sequence[str]
    destination: str
    elements: NotRequired[str | None]
    host_filter: NotRequired[str]
    approved: NotRequired[Sequence[bytes]]


class SetPriorityDict(TypedDict):
    type: Literal["prioritise"]
    jobs: Sequence[str]
    priority: int
    elements: NotRequired[str | None]


class SwapDict(TypedDict):
    type: Literal["swap"]
    jobs: Sequence[str]


# Changes to the cluster.


class ConfigureDict(TypedDict):
    type: Literal["configure"]
    verb: Literal["load", "set", "unset", "reset"]
    text: str
    source: NotRequired[str]
    trial: NotRequired[bool]


class ReserveDict(TypedDict, total=False):
    type: Required[Literal["reserve"]]
    hosts: Required[Sequence[str]]
    name: str
    start: int | None
    end: int | None
    duration_s: int | None
    tasks: int
    features: Sequence[str]
    slots: int
    access: Mapping[CredentialKind, Sequence[str]]
    by_name: bool


class UnreserveDict(TypedDict):
    type: Literal["unreserve"]
    name: str


class ManageDict(TypedDict):
    type: Literal["manage"]
    verb: str  # These two come from qmgr's parser.
    kind: str
    names: NotRequired[Sequence[str]]
    assignments: NotRequired[Sequence[tuple[str, str, str]]]


class ImportDict(TypedDict, total=False):
    type: Required[Literal["import"]]
    steps: Sequence[tuple[str, ManageDict]]
    policy: ConfigureDict | None
    next_job_number: int
    usage: Sequence[tuple[tuple[str, str, str, str], Sequence[tuple[int, int]]]]
    trial: bool


class BackupDict(TypedDict):
    type: Literal["backup"]
    path: bytes


class TerminateDict(TypedDict):
    type: Literal["terminate"]


# Tokens and trust.


class MakeTokenDict(TypedDict, total=False):
    type: Required[Literal["maketoken"]]
    digest: Required[bytes]
    role: str
    names: str
    rejoin: bool
    uses: int | None
    lifetime_s: int | None


class RevokeTokenDict(TypedDict):
    type: Literal["revoketoken"]
    name: str


class ListTokensDict(TypedDict):
    type: Literal["listtokens"]


class RetireStandbyDict(TypedDict):
    type: Literal["retirestandby"]
    name: str


class MakeApiTokenDict(TypedDict):
    type: Literal["makeapitoken"]
    digest: bytes
    lifetime_s: int
    label: NotRequired[str]


class RevokeApiTokenDict(TypedDict):
    type: Literal["revokeapitoken"]
    name: str


# Queries.


class ListJobsFields(TypedDict, total=False):
    """The optional fields of a listing, for functions that take them as keyword arguments."""

    target: str
    layout: JobLayout
    elements: bool
    resume: tuple[int, int]
    users: Sequence[str]
    states: str
    executing: bool
    history: bool
    pro: bool
    groups: Sequence[str]
    accounts: Sequence[str]
    name: str
    ended_after: float
    ended_before: float
    nodes: Sequence[str]
    fold: bool
    outcomes: Sequence[Outcome]
    with_place: bool


class ListJobsDict(ListJobsFields):
    type: Literal["listjobs"]


class SearchJobsDict(TypedDict, total=False):
    type: Required[Literal["search"]]
    text: str
    states: str
    user: str
    queue: str
    limit: int
    resume: int | None
    resume_index: int
    node: str
    outcomes: Sequence[Outcome]
    ended_after: float
    elements: bool


class MapArrayDict(TypedDict):
    type: Literal["maparray"]
    job: str


class ListTotalsDict(TypedDict):
    type: Literal["totals"]
    since: int
    until: int
    from_number: NotRequired[int]


class GetCapacityDict(TypedDict):
    type: Literal["capacity"]
    since: float
    until: float


class GetJobHistoryDict(TypedDict):
    type: Literal["trace"]
    job: str
    resume: NotRequired[int]


class ExplainJobDict(TypedDict):
    type: Literal["explain"]
    job: str


class DescribeJobDict(TypedDict):
    type: Literal["describejob"]
    job: str


class ListResultsDict(TypedDict, total=False):
    type: Required[Literal["listresults"]]
    job: Required[str]
    failed_only: bool
    stream: Literal["o", "e"] | None
    resume: int


class ListRowsDict(TypedDict):
    type: Literal["listrows"]
    job: str
    resume: NotRequired[int]


class FindSweepsDict(TypedDict, total=False):
    type: Required[Literal["findsweeps"]]
    arguments: Sequence[bytes]
    start_dir: bytes
    like: str
    resume: int


class FollowEventsDict(TypedDict, total=False):
    type: Required[Literal["follow"]]
    after: int | None
    job: str


class GetClusterInfoDict(TypedDict):
    type: Literal["inquire"]
    topic: ClusterTopic
    resume: NotRequired[int]
    name: NotRequired[str]


class GetAttributesDict(TypedDict):
    type: Literal["describe"]
    kind: str  # It may come from qmgr's parser.
    names: NotRequired[Sequence[str]]
    attributes: NotRequired[Sequence[str]]
    resume: NotRequired[str | None]


class SchedulerStatusFields(TypedDict, total=False):
    """The optional fields of a scheduler query, for functions that take them as keywords."""

    names: Sequence[str]
    resume: int
    asker: Mapping[CredentialKind, str]
    with_queues: bool


class GetSchedulerStatusDict(SchedulerStatusFields):
    type: Literal["survey"]
    topic: SchedulerTopic


class WaitForJobDict(TypedDict):
    type: Literal["wait"]
    job: str


class WaitForRunChangeDict(TypedDict):
    type: Literal["await"]
    job: str
    attempt: int
    checkpoint: NotRequired[int]
    turn: NotRequired[int]  # The encoded name of `suspension_serial`.


# Requests that the server passes on to another host.


class MomctlDict(TypedDict):
    type: Literal["inspect"]
    host: str
    action: NotRequired[MomctlAction]
    level: NotRequired[int]
    subject: NotRequired[str]


class AttachTarget(TypedDict, total=False):
    """The fields that say which part of a running job to attach to."""

    attempt: int | None
    node: str
    terminal: tuple[int, int] | None


class AttachToJobDict(AttachTarget):
    type: Literal["reach"]
    job: str
    session: bytes


class TransferFilesDict(TypedDict):
    type: Literal["send"]
    job: str
    attempt: int
    node: str
    host: str


class ReadOutputDict(TypedDict):
    type: Literal["read"]
    job: str
    stream: str
    spooled: bool


class AcceptAttachDict(TypedDict):
    type: Literal["pickup"]
    ticket: bytes
    failure: NotRequired[str]


# The reply to each of these lists the jobs that could not be changed.
JobChangeDict = (
    DeleteDict
    | HoldDict
    | SignalDict
    | RerunDict
    | ReleaseHoldsDict
    | CheckpointDict
    | RunNowDict
    | MoveDict
    | SetPriorityDict
    | SwapDict
)
# The reply to each of these is one page, and its `resume` says where the next page starts.
PagedRequestDict = (
    ListJobsDict
    | SearchJobsDict
    | GetJobHistoryDict
    | GetClusterInfoDict
    | GetAttributesDict
    | GetSchedulerStatusDict
    | ListResultsDict
    | ListRowsDict
    | FindSweepsDict
)
# Each of these opens a brokered connection.
StreamRequestDict = AttachToJobDict | TransferFilesDict | ReadOutputDict | AcceptAttachDict
RequestDict = (
    JobChangeDict
    | PagedRequestDict
    | SubmitManyDict
    | UploadRowsDict
    | DescribeJobDict
    | MapArrayDict
    | ListTotalsDict
    | GetCapacityDict
    | ConfigureDict
    | ReserveDict
    | UnreserveDict
    | ManageDict
    | ImportDict
    | BackupDict
    | TerminateDict
    | MakeTokenDict
    | RevokeTokenDict
    | ListTokensDict
    | RetireStandbyDict
    | MakeApiTokenDict
    | RevokeApiTokenDict
    | ExplainJobDict
    | FollowEventsDict
    | WaitForJobDict
    | WaitForRunChangeDict
    | MomctlDict
)
