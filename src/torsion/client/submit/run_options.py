"""The options that `torsion run` and `torsion rerun` both take."""

from collections.abc import Mapping
from typing import TypedDict

from msgspec import Struct

from torsion.client.submit.api_request import JobRequest

Value = str | int | float


class RunOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    """The part that `CommandRequest` and `RerunRequest` have in common."""

    resume: bool = False  # Skip the rows of a sweep that have succeeded before.
    limit: int | None = None  # How many elements may run at once.
    # The rest are as in `JobRequest`.
    name: str | None = None
    queue: str | None = None
    account: str | None = None
    resources: dict[str, Value] = {}
    variables: dict[str, str] = {}
    depend: str | None = None  # For a rerun it replaces the old ones, and "" removes them.
    hold: bool = False
    options: list[str] = []

    def as_job_request(self) -> JobRequest:
        """Returns a job that has those of these options that it knows, and no script."""
        return JobRequest(
            "",
            name=self.name,
            queue=self.queue,
            account=self.account,
            resources=self.resources,
            variables=self.variables,
            depend=self.depend,
            hold=self.hold,
            options=self.options,
        )


class RunFields(TypedDict, total=False):
    """The fields of `RunOptions`, as keyword arguments."""

    resume: bool
    limit: int
    name: str
    queue: str
    account: str
    resources: Mapping[str, Value]
    variables: Mapping[str, str]
    depend: str
    hold: bool
    options: list[str]
