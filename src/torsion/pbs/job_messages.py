"""The `submit` and `alter` messages, which hold PBS's text, turned into typed requests.

Text that cannot be read raises PbsError. Whether a value is allowed is for the rules to decide.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torsion.model.job_refusal import resource_field
from torsion.model.job_request import (
    ArrayRequest,
    CheckpointOptions,
    Dependencies,
    Destination,
    HoldKind,
    JoinedStreams,
    KeptStream,
    MailPoint,
    ModifyRequest,
    Resources,
    ResubmitRequest,
    StagedFile,
    SubmitRequest,
)
from torsion.model.ranges import Ranges
from torsion.model.settings import Server
from torsion.pbs import checkpoint_spec, errors, moab_extensions, qsub_option_table, resources
from torsion.pbs.array_spec import parse_array, parse_indices, parse_limit
from torsion.pbs.depend import parse_depend
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id, split_range

if TYPE_CHECKING:
    from torsion.protocol.requests import Alter, Options, Resubmit, Submit

Value = TypeVar("Value")
_NO_INDICES = Ranges()
# By key of the `alter` message. Each resource is a field of its own.
_ALTERED_FIELDS = {
    option.sent_as: option.field
    for option in qsub_option_table.OPTIONS
    if not option.local and option.field != "resources"
}


def submit_request(message: Submit, server: Server, user: str, host: str) -> SubmitRequest:
    """`user` and `host` say who sent the message."""
    array = None
    if message.array is not None:
        array = _parse_field("array", _parse_array, message.array)
    options = _common_fields(message, server, user, host)
    if message.depend is not None:
        options["dependencies"] = _dependencies(message.depend, server)
    return SubmitRequest(
        script=message.script,
        name=message.name,
        work_dir=message.work_dir,
        start_dir=message.start_dir,
        queue=message.destination,
        arguments=message.arguments,
        environment=message.exported,
        inherited_umask=message.inherited_umask,
        held=message.held,
        array=array,
        interactive=message.interactive,
        forwards_x11=message.forwards_x11,
        job_type=message.job_type,
        moab_variables=message.moab_variables,
        command_line=message.submit_args,
        is_command=message.is_command,
        sweep=message.sweep,
        skipped=Ranges.of(message.skipped) if message.skipped else _NO_INDICES,
        **options,
    )


def resubmit_request(message: Resubmit, server: Server, user: str, host: str) -> ResubmitRequest:
    """`user` and `host` say who sent the message."""
    options = _common_fields(message, server, user, host)
    if message.depend is not None:
        options["dependencies"] = _new_dependencies(message.depend, server)
    job_id, indices = split_range(message.job)
    if (element := parse_id(job_id, server.name).element) is not None:
        indices = str(element)
    return ResubmitRequest(
        indices=None if indices is None else tuple(parse_indices(indices)),
        failed_only=message.failed_only,
        aborted_only=message.aborted_only,
        skipped=Ranges.of(message.skipped),
        name=message.name,
        queue=message.destination,
        slot_limit=message.slot_limit,
        held=message.held,
        **options,
    )


def modify_request(message: Alter, server: Server, owner: str, host: str) -> ModifyRequest:
    """`owner` is the job's, and `host` is the one that the message came from."""
    options = _common_fields(message, server, owner, host)
    if message.slot_limit is not None:
        options["slot_limit"] = _parse_field("slot_limit", parse_limit, message.slot_limit)
    if message.holds is not None:
        options["holds"] = _holds(message.holds)
    if message.depend is not None:
        options["dependencies"] = _new_dependencies(message.depend, server)
    return ModifyRequest(
        name=message.name,
        checkpoint_name=message.checkpoint_name,
        restart_status=message.restart_status,
        **options,
    )


def altered_fields(message: Alter) -> set[str]:
    """Returns the fields that the message would change, without reading their values."""
    fields = {resource_field(name) for name in message.resources}
    for name, key in zip(message.__struct_fields__, message.__struct_encode_fields__, strict=True):
        if key in _ALTERED_FIELDS and getattr(message, name) not in (None, {}):
            fields.add(_ALTERED_FIELDS[key])
    return fields


def _common_fields(message: Options, server: Server, owner: str, host: str) -> dict[str, Any]:
    """Returns the fields of `JobOptions`, except for the dependencies."""
    fields = message.plain_values()
    fields["variables"] = message.variables
    if message.user_list is not None:
        _check_user_list(message.user_list, owner, host)
        fields["user_list"] = message.user_list
    if message.group_list is not None:
        fields["group"] = _group(message.group_list)
    if message.resources or message.extensions is not None:
        fields["resources"] = _resources(message, server)
        fields["extensions"] = message.extensions
    if message.output_path is not None:
        fields["output_path"] = Destination(message.output_path, message.output_host)
    if message.error_path is not None:
        fields["error_path"] = Destination(message.error_path, message.error_host)
    if message.join is not None:
        fields["join"] = JoinedStreams(message.join)
    if message.keep is not None:
        fields["keep"] = tuple(map(KeptStream, message.keep.replace("n", "")))
    if message.stage_in is not None:
        fields["stage_in"] = tuple(map(StagedFile._make, message.stage_in))
    if message.stage_out is not None:
        fields["stage_out"] = tuple(map(StagedFile._make, message.stage_out))
    if message.mail_points is not None:
        fields["mail_points"] = _mail_points(message.mail_points)
    if message.mail_users is not None:
        fields["mail_users"] = tuple(message.mail_users)
    if message.checkpoint is not None:
        fields["checkpoint"] = _checkpoint(message.checkpoint)
    return fields


def _parse_field(field: str, parse: Callable[[str], Value], text: str) -> Value:
    """Calls a parser that does not know which field it reads, and names the field in its error."""
    try:
        return parse(text)
    except errors.PbsError as error:
        error.field = field
        raise


def _parse_array(text: str) -> ArrayRequest:
    indices, limit = parse_array(text)
    return ArrayRequest(tuple(indices), limit, spelling=text)


def _dependencies(depend: str, server: Server) -> Dependencies:
    return _parse_field("dependencies", lambda text: parse_depend(text, server.name), depend)


def _new_dependencies(depend: str, server: Server) -> Dependencies:
    """Reads the dependencies that replace a job's own. An empty text removes them."""
    return _dependencies(depend, server) if depend else Dependencies()


def _check_user_list(user_list: str, owner: str, host: str) -> None:
    if others := _names_in(user_list) - {owner}:
        detail = f"MSG=ruserok failed validating {owner}/{min(others)} from {host}"
        cause = "a job runs as the user who submits it"
        raise errors.refusal(errors.BAD_USER, cause, detail=one_line(detail))


def _group(group_list: str) -> str:
    groups = _names_in(group_list)
    if len(groups) > 1:
        cause = "a job has one group, on all its nodes"
        raise errors.PbsError(*errors.BAD_GROUP, cause, field="group")
    return groups.pop()


def _names_in(text: str) -> set[str]:
    """Reads `NAME[@HOST],...`."""
    return {entry.partition("@")[0] for entry in text.split(",")}


def _resources(message: Options, server: Server) -> Resources:
    asked = {}
    if message.extensions:
        asked = _parse_field("extensions", moab_extensions.extension_resources, message.extensions)
    asked |= moab_extensions.plain_resources(message.resources, server.extra_resc)
    return resources.parse(resources.normalized(asked, server.extra_resc), server.extra_resc)


def _mail_points(letters: str) -> tuple[MailPoint, ...]:
    """TORQUE's `p` asks for no mail at all, as `n` does."""
    if "n" in letters or "p" in letters:
        return ()
    return tuple(map(MailPoint, letters))


def _checkpoint(text: str) -> CheckpointOptions:
    try:
        checkpoint_spec.checked(text)
    except ValueError as error:
        raise errors.illegal("c", str(error), field="checkpoint") from None
    return checkpoint_spec.parse_options(text)


def _holds(letters: str) -> tuple[HoldKind, ...]:
    if letters == "n":
        return ()
    if not letters or letters.strip("".join(HoldKind)):
        raise errors.illegal("h", "the holds are u, o and s, or n for none", field="holds")
    return tuple(map(HoldKind, letters))
