"""Torsion: a batch system for Linux clusters that speaks TORQUE's language."""

__version__ = "0.2.0"

# By module. They are imported on first use, because qsub must start without them.
_EXPORTS = {
    "torsion.client.api": ("Client",),
    "torsion.client.job_request": ("JobRequest",),
    "torsion.client.submitting": ("SubmitError", "SubmitWarning"),
    "torsion.client.thin": ("Unreachable",),
    "torsion.pbs.errors": ("PbsError",),
    "torsion.wire.facts": ("Event", "Job"),
}
__all__ = [
    "Client",
    "Event",
    "Job",
    "JobRequest",
    "PbsError",
    "SubmitError",
    "SubmitWarning",
    "Unreachable",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.client.api import Client
    from torsion.client.job_request import JobRequest
    from torsion.client.submitting import SubmitError, SubmitWarning
    from torsion.client.thin import Unreachable
    from torsion.pbs.errors import PbsError
    from torsion.wire.facts import Event, Job
else:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(__import__(module, fromlist=names), name)
        raise AttributeError(f"module 'torsion' has no attribute {name!r}")
