"""Torsion: a batch system for Linux clusters that speaks TORQUE's language."""

__version__ = "0.2.0"

# By module. They are imported on first use, because qsub must start without them.
_EXPORTS = {
    "torsion.client.api": ("Client",),
    "torsion.client.submit.api_request": ("JobRequest",),
    "torsion.client.submit.api_batches": ("SubmitError", "SubmitWarning"),
    "torsion.client.session": ("Unreachable",),
    "torsion.pbs.errors": ("PbsError",),
    "torsion.protocol.api_types": ("Event", "Job", "JobDetails"),
}
__all__ = [
    "Client",
    "Event",
    "Job",
    "JobDetails",
    "JobRequest",
    "PbsError",
    "SubmitError",
    "SubmitWarning",
    "Unreachable",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.client.api import Client
    from torsion.client.session import Unreachable
    from torsion.client.submit.api_batches import SubmitError, SubmitWarning
    from torsion.client.submit.api_request import JobRequest
    from torsion.pbs.errors import PbsError
    from torsion.protocol.api_types import Event, Job, JobDetails
else:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(__import__(module, fromlist=names), name)
        raise AttributeError(f"module 'torsion' has no attribute {name!r}")
