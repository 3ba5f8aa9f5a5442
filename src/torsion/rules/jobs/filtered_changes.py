"""Changes to a job that must pass the submit filter, as the job itself did.

The filter runs as the user, on the user's host. So the server refuses such a change with a
proposal, and the command asks again with the proposal's digest once the filter has accepted it.
"""

from hashlib import sha256

from msgspec import msgpack

from torsion.model.job import Job, JobSpec
from torsion.model.settings import Server
from torsion.pbs import checkpoint_spec, errors
from torsion.protocol.replies import UnfilteredChange
from torsion.protocol.requests import Alter, Move
from torsion.rules.events import Caller


class NeedsFilter(errors.PbsError):
    def __init__(self, proposal: UnfilteredChange) -> None:
        super().__init__(*errors.UNAUTHORIZED, "the change has not passed the submit filter")
        self.proposal = proposal


def check(
    server: Server,
    caller: Caller,
    request: Alter | Move,
    old: tuple[Job, JobSpec],
    new: tuple[Job, JobSpec],
) -> None:
    """An operator who changes another user's job overrules the filter, as they do the bounds."""
    program = request.host_filter or server.submit_filter
    if not program or caller.user != old[1].user:
        return
    typed = request.resources if isinstance(request, Alter) else {}
    after = _as_options(*new, typed)
    if isinstance(request, Alter):
        after += [("v", b"%s=%s" % pair) for pair in request.variables.items()]
        after += [("W", f"depend={request.depend}".encode())] if request.depend else []
    # It covers the whole job, so two changes cannot each pass alone and add up to a refused one.
    digest = sha256(msgpack.encode((old[0].number, after))).digest()
    if digest not in request.approved:
        raise NeedsFilter(UnfilteredChange("", program, _as_options(*old, {}), after, digest))


def _as_options(job: Job, spec: JobSpec, typed: dict[str, str]) -> list[tuple[str, bytes]]:
    """The options with which qsub would make this job. `typed` has the user's own spellings."""
    shape = job.shape
    asked = {name: text for name, text in spec.resources.items() if name not in spec.defaulted}
    valued: list[tuple[str, object]] = [
        ("N", spec.name),
        ("q", shape.queue),
        *(("l", f"{name}={typed.get(name, text)}") for name, text in asked.items()),
        ("A", shape.account),
        ("P", spec.project),
        ("t", spec.array_request),
        ("T", spec.job_type),
        ("p", shape.priority),
        ("K", None if shape.kill_delay_s is None else str(shape.kill_delay_s)),
        ("r", {None: "", True: "y", False: "n"}[job.rerunnable]),
        ("c", "" if spec.checkpoint == checkpoint_spec.UNSAID else spec.checkpoint),
        ("j", "" if spec.join == "n" else spec.join),
        ("k", "" if spec.keep == "n" else spec.keep),
        ("m", "" if job.mail_points == "a" else job.mail_points),
        ("M", ",".join(spec.mail_users)),
        ("o", spec.output_path),
        ("e", spec.error_path),
        ("d", spec.start_dir),
        ("S", spec.shell),
        ("W", spec.group_list and f"group_list={spec.group_list}"),
        ("W", spec.extensions and f"x={spec.extensions}"),
        ("W", spec.umask_given and f"umask=0{spec.umask:o}"),
    ]
    for name, files in (("stagein", spec.stage_in), ("stageout", spec.stage_out)):
        for file in files:
            host = (file.host or spec.submit_host).encode()
            valued.append(("W", b"%s=%s@%s:%s" % (name.encode(), file.local, host, file.remote)))
    switches = {"n": spec.exclusive, "f": shape.fault_tolerant, "I": spec.interactive}
    return [
        *((letter, _encoded(value)) for letter, value in valued if value),
        *((letter, b"") for letter, given in switches.items() if given),
    ]


def _encoded(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
