"""Changes to a job that must pass the submit filter, as the job itself did.

The filter runs as the user, on the user's host. So the server refuses such a change with a
proposal, and the command asks again with the proposal's digest once the filter has accepted it.
"""

from hashlib import sha256

from msgspec import msgpack
from msgspec.structs import replace

from torsion.model.job import Job, JobSpec
from torsion.model.settings import Server
from torsion.pbs import errors
from torsion.pbs.array_spec import parse_limit
from torsion.pbs.stored_options import as_qsub_options
from torsion.protocol.replies import UnfilteredChange
from torsion.protocol.requests import Alter, Move, Resubmit
from torsion.rules.events import Caller


class NeedsFilter(errors.PbsError):
    """Refuses a change until the submit filter has accepted the proposal."""

    def __init__(self, proposal: UnfilteredChange) -> None:
        super().__init__(*errors.UNAUTHORIZED, "the change has not passed the submit filter")
        self.proposal = proposal


def check(
    server: Server,
    caller: Caller,
    request: Alter | Move | Resubmit,
    old: tuple[Job, JobSpec],
    new: tuple[Job, JobSpec],
) -> None:
    """Raises NeedsFilter if there is a submit filter, and it has not accepted this change.

    An operator who changes another user's job overrules the filter, as they do the queue's bounds.
    """
    old_job, old_spec = old
    program = request.host_filter or server.submit_filter
    if not program or caller.user != old_spec.user:
        return
    after = _after_alter(request, *new) if isinstance(request, Alter) else as_qsub_options(*new)
    # The digest covers the whole job, so two changes that pass alone cannot add up to one that the
    # filter would refuse.
    digest = sha256(msgpack.encode((old_job.number, after))).digest()
    if digest not in request.approved:
        raise NeedsFilter(UnfilteredChange("", program, as_qsub_options(*old), after, digest))


def _after_alter(request: Alter, job: Job, spec: JobSpec) -> list[tuple[str, bytes]]:
    """Returns qsub's options for the changed job, with the changes as the user spelled them."""
    as_typed = {name: request.resources.get(name, text) for name, text in spec.resources.items()}
    spec = replace(spec, resources=as_typed)
    if request.slot_limit is not None:
        indices = spec.array_request.partition("%")[0]
        spec = replace(spec, array_request=f"{indices}%{parse_limit(request.slot_limit)}")
    options = as_qsub_options(job, spec)
    options += [("v", b"%s=%s" % pair) for pair in request.variables.items()]
    if request.depend:
        options.append(("W", f"depend={request.depend}".encode()))
    return options
