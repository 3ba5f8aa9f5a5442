"""What clients ask of the server, and its replies. Each request gets exactly one reply."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from torsion.model.settings import Role

Count = Annotated[int, Meta(ge=0, le=2**62)]


class Envelope(Struct, array_like=True):
    version: int
    # Made by the client and kept over retries, so that a change is made once.
    request_id: Annotated[bytes, Meta(max_length=64)]
    request: Raw


class Message(Struct, tag=str.lower, forbid_unknown_fields=True):
    pass


class Submit(Message):
    """Values are as the user wrote them. Paths are absolute; one ending in `/` is a folder."""

    script: bytes
    name: str
    work_dir: bytes
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o077
    destination: str = ""
    account: str = ""
    resources: dict[str, str] = {}
    variables: dict[bytes, bytes] = {}
    exported: dict[bytes, bytes] = {}  # The whole environment, which `variables` overrides.
    output_path: bytes = b""
    error_path: bytes = b""
    join: Literal["n", "oe", "eo"] = "n"
    start_dir: bytes = b""
    shell: bytes = b""
    arguments: tuple[bytes, ...] = ()
    held: bool = False
    rerunnable: bool | None = None
    array: str | None = None
    depend: str | None = None
    submit_args: str = ""
    umask_given: bool = False  # By -W umask, and not just inherited.
    exclusive: bool = False
    interactive: bool = False
    output_host: str = ""
    error_host: str = ""
    # Each is (path on the node, host, path there).
    stage_in: list[tuple[bytes, str, bytes]] = []
    stage_out: list[tuple[bytes, str, bytes]] = []


class Delete(Message):
    jobs: list[str]
    elements: str | None = None
    everything: bool = False  # All that the caller may delete.


class Hold(Message):
    jobs: list[str]
    kinds: str = "u"
    elements: str | None = None
    release: bool = False


class Manage(Message):
    """One of qmgr's changing commands. Each assignment is (attribute, operator, value)."""

    verb: Literal["create", "delete", "set", "unset"]
    kind: Literal["server", "queue", "node"]
    names: list[str] = []
    assignments: list[tuple[str, str, str]] = []


class MakeToken(Message):
    """The client makes the secret, so that the server never has it until it is used."""

    digest: Annotated[bytes, Meta(min_length=32, max_length=32)]
    role: Role = Role.ANY
    names: Annotated[str, Meta(max_length=1024)] = "*"
    rejoin: bool = False
    uses: Count | None = 1
    lifetime_s: Count | None = 3600


class RevokeToken(Message):
    name: str


class ListTokens(Message):
    pass


class ListJobs(Message):
    """One page of a listing. `target` is a job, a queue, or empty for all."""

    target: str = ""
    full: bool = False
    elements: bool = False
    resume: tuple[Count, Count] = (0, 0)


class Describe(Message):
    kind: Literal["server", "queue", "node", "login"]
    names: list[str] = []
    attributes: list[str] = []  # Empty for all.


class Wait(Message):
    """Answered when the job is complete, or after some seconds to show that the server lives."""

    job: str


class Reach(Message):
    """Asks to be put through to a running job on one of its nodes, or to its terminal."""

    job: str
    session: Annotated[bytes, Meta(max_length=64)]
    attempt: int | None = None
    node: str = ""  # Empty for the first.
    terminal: tuple[Count, Count] | None = None


class Send(Message):
    """A run's first node asks to be put through to a courier on a host that has its files."""

    job: str
    attempt: int
    node: str
    host: str


class Inspect(Message):
    """momctl's request to a host's pbs_mom. `subject` is the attribute or the job."""

    host: str
    action: Literal["diagnose", "query", "cycle", "clear"] = "diagnose"
    level: Count = 0
    subject: str = ""


class PickUp(Message):
    """The other end's answer to a Reach or a Send."""

    ticket: bytes
    failure: str = ""


Change = Submit | Delete | Hold | Manage | MakeToken | RevokeToken
Query = ListJobs | ListTokens | Describe | Wait
Call = Reach | Send | Inspect | PickUp
Request = Change | Query | Call


class Problem(Message):
    """A refusal. Among the `problems` of a reply, `subject` is the job that it concerns."""

    code: int
    text: str
    cause: str = ""
    subject: str = ""


class Retry(Message):
    cause: str
    reached: bool = False  # The server itself is well, and waits for something else.
    queued: bool = False  # So is the other host, which has been told.


class Submitted(Message):
    job_id: str
    warnings: list[str]


class Done(Message):
    problems: list[Problem] = []
    warnings: list[str] = []


class JobPage(Message):
    """A row is its fields joined by NUL, which a thin client splits far faster than it decodes.

    A brief row is id, name, user, CPU time, state and queue. A full row is the id, then each
    attribute's name and value.
    """

    rows: list[str]
    resume: tuple[int, int] | None


class Description(Struct):
    name: str
    attributes: list[tuple[str, str]]
    settings: list[tuple[str, str]]  # What `qmgr` would set to recreate it.


class Descriptions(Message):
    objects: list[Description]
    warnings: list[str] = []


class Waited(Message):
    complete: bool
    exit_status: int | None = None
    comment: str = ""


class Connected(Message):
    """From here on, every frame passes to the other end. An empty one says that it hung up."""

    # For a courier: the only paths that it may touch, and how to write them.
    paths: dict[str, bytes] = {}
    umask: int = 0o077
    start_count: int = 1


class Tokens(Message):
    """What a token must tell a host about the cluster, and a row for each token."""

    addresses: list[str]
    fingerprint: bytes
    rows: list[tuple[str, ...]]


class Lines(Message):
    lines: list[str]
    resume: int | None = None


class Enrolled(Message):
    certificate: bytes = b""
    authority: bytes = b""


Reply = (
    Problem | Retry | Submitted | Done | JobPage | Descriptions | Waited | Connected | Tokens
) | (Lines | Enrolled)
