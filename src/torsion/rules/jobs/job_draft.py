"""Checking the options that submitting and modifying share, and putting them into job records."""

import re
from collections.abc import Container
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace

from torsion.model.job import SERVER_HOST, Job, JobSpec, Staging
from torsion.model.job_refusal import JobRefused, JobWarning, Reason, invalid_value
from torsion.model.job_request import (
    Destination,
    JobOptions,
    JoinedStreams,
    KeptStream,
    StagedFile,
)
from torsion.model.resource_request import RequestGroup
from torsion.pbs import (
    checkpoint_spec,
    input_limits,
    output_paths,
    resource_defaults,
    resources,
    units,
)
from torsion.pbs.environment import join_variables
from torsion.pbs.escaping import one_line
from torsion.rules.events import Caller
from torsion.rules.jobs import mail_events
from torsion.rules.state import Cluster

# Sendmail would take anything else for an option, a program, a file or several addresses.
_MAIL_ADDRESS = re.compile(r'(?![-/])(?!.*[|,;:<>()"\\])[^@]+(@[^@]+)?')
# A node sets these variables itself, unless the user has given them by name.
_SET_BY_NODES = ("HOME", "TMPDIR")
_PATH_OF_A_STREAM = re.compile(rb"/dev/(stdout|stderr|fd/.*)|/proc/self/.*")
_NONE = "n"  # How a record says that no stream is kept, or that no mail is sent.


class _Stream(NamedTuple):
    """Standard output or standard error, and the fields that say where it goes."""

    letter: str
    path_field: str
    host_field: str


_OUTPUT = _Stream(output_paths.OUTPUT, "output_path", "output_host")
_ERROR = _Stream(output_paths.ERROR, "error_path", "error_host")


class JobDraft:
    """Copies of a job's records, with the changes that a request asks for so far.

    Its methods raise JobRefused. The cluster is unchanged until a rule adopts the draft.
    """

    def __init__(self, cluster: Cluster, caller: Caller, job: Job, spec: JobSpec) -> None:
        self._cluster = cluster
        self._caller = caller
        self.job = replace(job)
        self.spec = spec
        self.contents: dict[bytes, bytes] = {}  # New scripts and variables, by digest.
        self.warnings: list[JobWarning] = []

    def apply_options(self, options: JobOptions) -> None:
        """Applies all but the variables and the dependencies, which need more than the request."""
        self._set_identity(options)
        self._set_resources(options)
        self._set_streams(options)
        self._set_staging(options)
        self._set_mail(options)
        self._set_checkpoint(options)
        self._set_plain_options(options)

    def similar_job(self, number: int, name: str, script: bytes, options: JobOptions) -> "JobDraft":
        """Returns the draft of a job that differs from this one only in number, name and script.

        `options` are those that this draft was made from.
        """
        other = JobDraft(self._cluster, self._caller, self.job, self.spec)
        other.job.number = number
        if name != self.spec.name:
            other.rename(name)
        given = [place.path for place in (options.output_path, options.error_path) if place]
        fields = {"script_digest": other.add_content(script)}
        for stream in (_OUTPUT, _ERROR):
            path = getattr(self.spec, stream.path_field)
            other._note_naming(stream, after_job=path not in given)
            if path not in given:
                fields[stream.path_field] = other._file_in(path[: path.rindex(b"/") + 1], stream)
        other._update_spec(**fields)
        return other

    def renumber_files(self, old_number: int) -> None:
        """Gives this job's name and number to the files that were named after another job."""
        for stream in (_OUTPUT, _ERROR):
            path = getattr(self.spec, stream.path_field)
            if path.endswith(output_paths.default_suffix(stream.letter, old_number)):
                self._note_naming(stream, after_job=True)
                directory = path[: path.rindex(b"/") + 1]
                self._update_spec(**{stream.path_field: self._file_in(directory, stream)})

    def rename(self, name: str) -> None:
        if not name:
            raise invalid_value("name", "the name is empty")
        check_word("name", name)
        self._update_spec(name=name)

    def set_variables(self, variables: dict[bytes, bytes], named: Container[bytes]) -> None:
        """`named` are those that the user gave by name, and not with the whole environment."""
        for name, value in variables.items():
            if not name or b"=" in name or b"\0" in name or b"\0" in value:
                raise invalid_value("variables", f"'{one_line(name)}' cannot be a variable")
            if len(name) + len(value) >= input_limits.VARIABLE_BYTES:
                cause = f"the variable {one_line(name[:80])} is larger than 128kb"
                raise JobRefused(Reason.TOO_LARGE, "", cause)
        block = join_variables(variables)
        if len(block) > input_limits.ENVIRONMENT_BYTES:
            limit = units.format_size(input_limits.ENVIRONMENT_BYTES)
            raise JobRefused(Reason.TOO_LARGE, "", f"the variables are larger than {limit}")
        self._update_spec(
            variables_digest=self.add_content(block),
            named_variables=tuple(name for name in _SET_BY_NODES if name.encode() in named),
        )

    def add_content(self, content: bytes) -> bytes:
        """Notes a script or a block of variables for storing, and returns its digest."""
        digest = sha256(content).digest()
        self.contents[digest] = content
        return digest

    def _update_spec(self, **fields: Any) -> None:
        self.spec = replace(self.spec, **fields)

    def _set_plain_options(self, options: JobOptions) -> None:
        """Stores each of the `PlainOptions` in whichever record has a field of its name."""
        for field, value in options.plain_values().items():
            if isinstance(value, str):
                check_word(field, value)
            elif isinstance(value, bytes):
                check_path(field, value)
            if field in JobSpec.__struct_fields__:
                self._update_spec(**{field: value})
            elif field in RequestGroup.__struct_fields__:
                self.job.request_group = replace(self.job.request_group, **{field: value})
            else:
                setattr(self.job, field, value)
        if options.umask is not None:
            self._update_spec(umask_given=True)
        if self.spec.interactive:
            self.job.rerunnable = False

    def _set_identity(self, options: JobOptions) -> None:
        if options.user_list is not None:
            self._update_spec(user_list=one_line(options.user_list))
        caller, owner, group = self._caller, self.spec.user, options.group
        if group is None:
            return
        if caller.user != owner:
            cause = "only a job's owner may change its group"
            raise JobRefused(Reason.GROUP_NOT_PERMITTED, "group", cause)
        if group not in (caller.group, *caller.other_groups):
            cause = f"{owner} is not a member of {group!r}"
            raise JobRefused(Reason.NOT_IN_GROUP, "group", cause, user=owner, group=group)
        self.job.request_group = replace(self.job.request_group, group=group)
        self._update_spec(group="" if group == caller.group else group, group_list=group)

    def _set_resources(self, options: JobOptions) -> None:
        if options.resources is None:
            return
        given = resources.as_list(options.resources, self._cluster.server.extra_resc)
        spec, extensions = self.spec, options.extensions
        kept = resource_defaults.kept_beside(spec, given, new_extensions=extensions is not None)
        self._update_spec(
            resources=kept | given,
            defaulted=tuple(name for name in spec.defaulted if name in kept and name not in given),
            extensions=spec.extensions if extensions is None else one_line(extensions),
        )

    def _set_checkpoint(self, options: JobOptions) -> None:
        if options.checkpoint is None:
            return
        try:
            self._update_spec(checkpoint=checkpoint_spec.format_options(options.checkpoint))
        except ValueError as error:
            raise invalid_value("checkpoint", str(error)) from None

    def _set_streams(self, options: JobOptions) -> None:
        join = self.spec.join if options.join is None else options.join.value
        keep = self.spec.keep if options.keep is None else "".join(options.keep) or _NONE
        if options.keep and _kept_at_home(keep) and self._caller.user != self.spec.user:
            cause = "only the job's owner knows their home"
            raise JobRefused(Reason.HOME_DIRECTORY_UNKNOWN, "keep", cause)
        if (join, keep) != (self.spec.join, self.spec.keep):
            self._clear_implied_paths(join, keep)
            self._update_spec(join=join, keep=keep)

        # Joined streams both go to the file that was named for the stream that takes them.
        sources = {_OUTPUT: _OUTPUT, _ERROR: _ERROR}
        if join == JoinedStreams.ERROR and options.error_path:
            sources[_OUTPUT] = _ERROR
        elif join == JoinedStreams.OUTPUT and options.output_path:
            sources[_ERROR] = _OUTPUT
        for stream, source in sources.items():
            if destination := getattr(options, source.path_field):
                _check_stream_path(source.path_field, destination.path)
                self._direct_stream(stream, destination, source.path_field)
        for stream in sources:
            if not getattr(self.spec, stream.path_field):
                default = Destination(self.spec.work_dir.rstrip(b"/") + b"/", self.spec.submit_host)
                self._direct_stream(stream, default, stream.path_field)

    def _clear_implied_paths(self, join: str, keep: str) -> None:
        """Joining and keeping streams work by setting paths, so undoing them clears those paths."""
        spec = self.spec
        no_longer_kept = _kept_at_home(spec.keep) - _kept_at_home(keep)
        is_separated = join != spec.join and spec.output_path == spec.error_path
        for stream in (_OUTPUT, _ERROR):
            was_joined = is_separated and spec.join[1:] == stream.letter
            suffix = output_paths.default_suffix(stream.letter, self.job.number)
            has_default_name = getattr(spec, stream.path_field).endswith(suffix)
            if was_joined or (has_default_name and stream.letter in no_longer_kept):
                self._update_spec(**{stream.path_field: b""})

    def _direct_stream(self, stream: _Stream, destination: Destination, field: str) -> None:
        """`field` is the one that gave the destination, which a warning names."""
        path = destination.path
        is_directory = path.endswith(b"/")
        self._note_naming(stream, after_job=is_directory)
        if is_directory:
            path = self._file_in(path, stream)
        host = self._find_host(destination.host)
        if host is None:
            host = self._caller.via
            text = f"{destination.host} is not in this cluster, so the file goes to"
            warning = JobWarning(f"{{field}}: {text} {self._caller.host}", field)
            if warning not in self.warnings:
                self.warnings.append(warning)
        self._update_spec(**{stream.host_field: host, stream.path_field: path})

    def _note_naming(self, stream: _Stream, *, after_job: bool) -> None:
        """Records that a file is named after the job, so that nodes expand nothing in that name.

        Nearly every name has nothing to expand, and so needs no record.
        """
        letters = self.spec.named_after_job.replace(stream.letter, "")
        if after_job and ("$" in self.spec.name or "^" in self.spec.name):
            letters += stream.letter
        if letters != self.spec.named_after_job:
            self._update_spec(named_after_job=letters)

    def _file_in(self, directory: bytes, stream: _Stream) -> bytes:
        return directory + output_paths.default_name(self.spec.name, stream.letter, self.job.number)

    def _set_staging(self, options: JobOptions) -> None:
        for field, files in (("stage_in", options.stage_in), ("stage_out", options.stage_out)):
            if files is not None:
                self._update_spec(**{field: tuple(self._staging(field, file) for file in files)})
        if len(self.spec.stage_in) + len(self.spec.stage_out) > input_limits.STAGED_PATHS:
            cause = f"at most {input_limits.STAGED_PATHS} paths can be staged; name a directory"
            raise invalid_value("stage_out" if options.stage_out else "stage_in", cause)

    def _staging(self, field: str, file: StagedFile) -> Staging:
        for path in (file.on_node, file.on_host):
            if b"\0" in path or len(path) > input_limits.PATH_BYTES:
                raise invalid_value(field, "a staged path is too long or holds a NUL")
        host = self._find_host(file.host)
        if host is None:
            cause = f"files are staged only between the cluster's hosts, and {file.host} is not one"
            raise invalid_value(field, cause)
        return Staging(file.on_node, host, file.on_host)

    def _find_host(self, name: str) -> str | None:
        """Returns the cluster's own name for a host, or None if it is not in the cluster.

        A name with a domain must match whole. The command drops a domain that makes no difference.
        """
        cluster, caller = self._cluster, self._caller
        if name in ("", "localhost"):
            return caller.via
        if name in cluster.hosts and name not in (caller.host, cluster.server.name):
            return name
        if _names_host(name, caller.host):
            return caller.via
        if _names_host(name, cluster.server.name):
            return SERVER_HOST
        return next((host for host in cluster.hosts if _names_host(name, host)), None)

    def _set_mail(self, options: JobOptions) -> None:
        if options.mail_users is not None:
            _check_mail_users(options.mail_users)
            self._update_spec(mail_users=options.mail_users)
        if options.mail_points is not None:
            self.job.mail_points = "".join(options.mail_points) or _NONE
        if options.mail_points and (cause := mail_events.why_none(self._cluster)):
            text = f"{{field}}: no mail will be sent, because {cause}"
            self.warnings.append(JobWarning(text, "mail_points"))


def check_word(field: str, text: str) -> None:
    if " " in text or not text.isprintable():
        raise invalid_value(field, f"{text[:200]!r} has white space or controls")
    if len(text) > input_limits.NAME_CHARACTERS:
        raise invalid_value(field, f"it is longer than {input_limits.NAME_CHARACTERS} characters")


def check_path(field: str, path: bytes) -> None:
    if not path.startswith(b"/"):
        raise invalid_value(field, f"'{one_line(path[:200])}' is not absolute")
    if b"\0" in path or len(path) > input_limits.PATH_BYTES:
        raise invalid_value(field, "the path is too long or holds a NUL")


def _check_stream_path(field: str, path: bytes) -> None:
    check_path(field, path)
    if _PATH_OF_A_STREAM.fullmatch(path):
        raise JobRefused(Reason.PATH_IS_A_STREAM, field, f"a batch job has no {one_line(path)}")


def _check_mail_users(addresses: tuple[str, ...]) -> None:
    if len(addresses) > input_limits.MAIL_USERS:
        raise invalid_value("mail_users", f"it has more than {input_limits.MAIL_USERS} addresses")
    for address in addresses:
        check_word("mail_users", address)
        if not _MAIL_ADDRESS.fullmatch(address):
            raise invalid_value("mail_users", f"{address!r} is not a mail address")


def _kept_at_home(keep: str) -> set[str]:
    """Returns the letters of the streams that are written in the owner's home directory."""
    return set() if KeptStream.AT_DESTINATION in keep else set(keep) - {_NONE}


def _names_host(name: str, host: str) -> bool:
    """Whether `name` is the host's name, with its domain or without."""
    host = host.lower()
    return name.lower() in (host, host.partition(".")[0])
