"""What the scheduler stores: its configuration, reservations and fairshare usage."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field


class CredentialKind(StrEnum):
    """The kinds of credential. A class is Maui's word for a queue."""

    USER = "user"
    GROUP = "group"
    ACCOUNT = "account"
    QOS = "qos"
    CLASS = "class"


class Credential(NamedTuple):
    """A user, group, account, QOS or class, to which policy and reservations can refer."""

    kind: CredentialKind
    name: str


class PolicyDefaults(StrEnum):
    """Whether Torsion's or Maui's defaults apply to the settings that are not given."""

    DEFAULT = "default"
    MAUI = "maui"


class PolicySetting(Struct, frozen=True, array_like=True):
    """The text of one setting, and where it came from, such as a line of maui.cfg."""

    value: str
    origin: str


class SchedulerConfig(Struct, frozen=True):
    """The scheduler's settings as text, by keys such as `FSDEPTH` and `USERCFG[ada] MAXJOB`."""

    base: PolicyDefaults = PolicyDefaults.DEFAULT
    settings: dict[str, PolicySetting] = {}


# A job gives this in place of a reservation's name to mean any that it has access to.
ANY_RESERVATION = "*"


class Reservation(Struct, frozen=True, omit_defaults=True):
    """Nodes or slots that are kept, for a span of time, for the jobs that have access."""

    name: str
    start: float
    end: float
    nodes: tuple[str, ...] | None = None  # None means all nodes, even those that join later.
    slots: int = 0  # How many slots it takes on each node. 0 means the whole node.
    access: tuple[Credential, ...] = ()  # A job that has one of these has access.
    # The credentials in `access` whose jobs run elsewhere if they can.
    last_resort: tuple[Credential, ...] = ()
    # Any job with at most this walltime has access.
    max_walltime_s: int = field(name="longest_walltime_s", default=0)
    by_name: bool = False  # Whether only the jobs that ask for it by name may use it.
    made_by: str = ""
    # These two are only for an occurrence of a standing reservation, which is not stored. They are
    # the standing reservation's name, and the longest time between two of its occurrences.
    series: str = ""
    longest_gap_s: float = 0.0
    # The credentials in `access` whose jobs neither prefer nor avoid the reservation.
    neutral: tuple[Credential, ...] = ()
    required: tuple[Credential, ...] = ()  # A job must have all of these.
    denied: tuple[Credential, ...] = ()  # A job must have none of these.
    walltime_required: bool = False  # Whether every job above the walltime limit is kept out.
    # Any job with at most this many slots has access.
    max_slots: int = field(name="most_slots", default=0)
    slots_required: bool = False  # Whether every job above the limit on slots is kept out.
    for_preemptees: bool = False  # Whether any job that can be preempted has access.

    @property
    def stem(self) -> str:
        """The name without its final number, such as `maintenance` for `maintenance.0`."""
        return self.series or self.name.rpartition(".")[0]

    def is_called(self, name: str) -> bool:
        return name in (self.name, self.stem)

    def answers_to(self, asked: str) -> bool:
        """Whether a job that asks for this name, or for any reservation, means this one."""
        return asked == ANY_RESERVATION or self.is_called(asked)


class FairshareUsage(Struct, array_like=True):
    """One credential's processor-seconds, by the start of each fairshare window."""

    accrued_at: float
    windows: dict[int, float] = {}
