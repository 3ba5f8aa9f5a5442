"""What the scheduler stores: its configuration, reservations and fairshare usage."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct


class CredentialKind(StrEnum):
    """Of credential. A class is a queue."""

    USER = "user"
    GROUP = "group"
    ACCOUNT = "account"
    QOS = "qos"
    CLASS = "class"


class Credential(NamedTuple):
    """Who can have a priority, a limit, a fairshare target or access to a reservation."""

    kind: CredentialKind
    name: str


class PolicyDefaults(StrEnum):
    """Whose defaults stand where nothing is set."""

    DEFAULT = "default"
    MAUI = "maui"


class PolicySetting(Struct, frozen=True, array_like=True):
    value: str
    origin: str


class SchedulerConfig(Struct, frozen=True):
    """Settings are kept as text, by keys such as `FSDEPTH` and `USERCFG[ada] MAXJOB`."""

    base: PolicyDefaults = PolicyDefaults.DEFAULT
    settings: dict[str, PolicySetting] = {}


# In place of a reservation's name: whichever ones the job has access to.
ANY_RESERVATION = "*"


class Reservation(Struct, frozen=True, omit_defaults=True):
    name: str
    start: float
    end: float
    nodes: tuple[str, ...] | None = None  # None for all, even those that join later.
    slots: int = 0  # On each node. 0 for all of it.
    access: tuple[Credential, ...] = ()
    last_resort: tuple[Credential, ...] = ()  # Those of `access` that go elsewhere if they can.
    longest_walltime_s: int = 0  # Any job this short has access.
    by_name: bool = False
    made_by: str = ""
    # Only for a standing reservation's occurrences, which are not stored: its name, and the
    # longest time between two.
    series: str = ""
    longest_gap_s: float = 0.0
    neutral: tuple[Credential, ...] = ()  # Those of `access` that neither prefer nor avoid it.
    required: tuple[Credential, ...] = ()  # A job must have all of these.
    denied: tuple[Credential, ...] = ()  # A job must have none of these.
    walltime_required: bool = False  # No longer job has access.
    most_slots: int = 0  # Any job this small has access.
    slots_required: bool = False  # No larger job has access.
    for_preemptees: bool = False

    @property
    def stem(self) -> str:
        """Its name without its number."""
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
