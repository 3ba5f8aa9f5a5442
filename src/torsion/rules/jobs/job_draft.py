"""The options that qsub and qalter share, checked and put into copies of a job's records."""

import re
from collections.abc import Container
from hashlib import sha256
from itertools import chain
from typing import Any

from msgspec.structs import replace

from torsion.model.job import SERVER_HOST, Job, JobSpec, Staging
from torsion.pbs import checkpoint_spec, errors, input_limits, moab_extensions, resources, units
from torsion.pbs.environment import join_variables
from torsion.pbs.escaping import one_line
from torsion.protocol.requests import Options
from torsion.rules.events import Caller
from torsion.rules.jobs import mail_events
from torsion.rules.state import Cluster

# To sendmail, what this leaves out would be an option, a program, a file or several addresses.
_ADDRESS = re.compile(r'(?![-/])(?!.*[|,;:<>()"\\])[^@]+(@[^@]+)?')
# A node sets these itself, unless the user has given them by name.
_SET_BY_NODES = ("HOME", "TMPDIR")
_OWN_STREAM = re.compile(rb"/dev/(stdout|stderr|fd/.*)|/proc/self/.*")


class JobDraft:
    def __init__(self, cluster: Cluster, caller: Caller, job: Job, spec: JobSpec) -> None:
        self._cluster = cluster
        self._caller = caller
        self.job = replace(job)
        self.spec = spec
        self.contents: dict[bytes, bytes] = {}
        self.warnings: list[str] = []

    def take(self, options: Options) -> None:
        self._take_identity(options)
        self._take_resources(options)
        self._take_files(options)
        self._take_mail(options)
        if options.shell is not None:
            check_path("S", options.shell)
        if options.checkpoint is not None:
            _check_checkpoint(options.checkpoint)
        for flag, text in (("A", options.account), ("P", options.project)):
            check_word(flag, text or "")
        self._describe(
            project=options.project,
            shell=options.shell,
            keep=options.keep,
            checkpoint=options.checkpoint,
            umask=options.umask,
            umask_given=None if options.umask is None else True,
        )
        self._shape(
            account=options.account,
            priority=options.priority,
            kill_delay_s=options.kill_delay,
            fault_tolerant=options.fault_tolerant,
        )
        if options.not_before is not None:
            self.job.not_before = options.not_before
        if options.rerunnable is not None:
            self.job.rerunnable = options.rerunnable and not self.spec.interactive

    def twin(self, number: int, name: str, script: bytes, options: Options) -> "JobDraft":
        """Of a job that is the same but for these. `options` are what both were given."""
        twin = JobDraft(self._cluster, self._caller, self.job, self.spec)
        twin.job.number = number
        if name != self.spec.name:
            twin.rename(name)
        named = (options.output_path, options.error_path)
        output, error = (
            path if path in named else twin._file_in(path[: path.rindex(b"/") + 1], letter)
            for path, letter in ((self.spec.output_path, "o"), (self.spec.error_path, "e"))
        )
        twin.spec = replace(
            twin.spec, output_path=output, error_path=error, script_digest=twin.stored(script)
        )
        for letter, path in (("o", output), ("e", error)):
            twin._note_naming(letter, after_job=path not in named)
        return twin

    def rename(self, name: str) -> None:
        if not name:
            raise errors.illegal("N", "the name is empty")
        check_word("N", name)
        self._describe(name=name)

    def set_variables(self, variables: dict[bytes, bytes], named: Container[bytes]) -> None:
        """`named` are those that the user gave by name, and not with the whole environment."""
        for name, value in variables.items():
            if not name or b"=" in name or b"\0" in name or b"\0" in value:
                raise errors.illegal("v", f"'{one_line(name)}' cannot be a variable")
            if len(name) + len(value) >= input_limits.VARIABLE_BYTES:
                cause = f"the variable {one_line(name[:80])} is larger than 128kb"
                raise errors.refusal(errors.BAD_REQUEST, cause)
        block = join_variables(variables)
        if len(block) > input_limits.ENVIRONMENT_BYTES:
            cause = (
                f"the variables are larger than {units.format_size(input_limits.ENVIRONMENT_BYTES)}"
            )
            raise errors.refusal(errors.BAD_REQUEST, cause)
        self._describe(
            variables_digest=self.stored(block),
            named_variables=tuple(name for name in _SET_BY_NODES if name.encode() in named),
        )

    def stored(self, content: bytes) -> bytes:
        digest = sha256(content).digest()
        self.contents[digest] = content
        return digest

    def _describe(self, **fields: Any) -> None:
        if given := {name: value for name, value in fields.items() if value is not None}:
            self.spec = replace(self.spec, **given)

    def _shape(self, **fields: Any) -> None:
        if given := {name: value for name, value in fields.items() if value is not None}:
            self.job.shape = replace(self.job.shape, **given)

    def _take_identity(self, options: Options) -> None:
        caller, owner = self._caller, self.spec.user
        if options.user_list is not None:
            if others := {it.partition("@")[0] for it in options.user_list.split(",")} - {owner}:
                detail = f"MSG=ruserok failed validating {owner}/{min(others)} from {caller.host}"
                cause = "a job runs as the user who submits it"
                raise errors.refusal(errors.BAD_USER, cause, detail=one_line(detail))
            self._describe(user_list=one_line(options.user_list))
        if options.group_list is None:
            return
        groups = {entry.partition("@")[0] for entry in options.group_list.split(",")}
        if len(groups) > 1:
            raise errors.refusal(errors.BAD_GROUP, "a job has one group, on all its nodes")
        if caller.user != owner:
            raise errors.refusal(errors.BAD_GROUP, "only a job's owner may change its group")
        if (group := groups.pop()) not in (caller.group, *caller.other_groups):
            detail = f"MSG=user {owner} is not a member of group {group} in server password file"
            raise errors.refusal(errors.BAD_GROUP, detail=one_line(detail))
        self._shape(group=group)
        self._describe(group="" if group == caller.group else group, group_list=group)

    def _take_resources(self, options: Options) -> None:
        spec, extensions = self.spec, options.extensions
        declared = self._cluster.server.extra_resc
        given = moab_extensions.extension_resources(extensions or "")
        given |= moab_extensions.plain_resources(options.resources, declared)
        given = resources.normalized(given, declared)
        # The ways of giving a size exclude each other, so a new one replaces all.
        dropped = set(resources.SIZING if given.keys() & resources.SIZING else ())
        if dropped and "tpn" in spec.defaulted:
            dropped.add("tpn")
        if given.keys() & {"mem", "pmem"}:
            dropped |= {"mem", "pmem"}.intersection(spec.defaulted)
        if extensions is not None:
            dropped |= moab_extensions.extension_resources(spec.extensions or "").keys()
        kept = {name: text for name, text in spec.resources.items() if name not in dropped}
        self._describe(
            resources=kept | given,
            defaulted=tuple(it for it in spec.defaulted if it in kept and it not in given),
            exclusive=options.exclusive,
            extensions=extensions and one_line(extensions),
        )

    def _take_files(self, options: Options) -> None:
        self._undo_placing(options)
        join = options.join or self.spec.join
        output = (options.output_host, options.output_path, "o")
        error = (options.error_host, options.error_path, "e")
        streams = {
            "output": error if join == "eo" and options.error_path else output,
            "error": output if join == "oe" and options.output_path else error,
        }
        for stream, (host, path, flag) in streams.items():
            if path is not None:
                check_path(flag, path)
                if _OWN_STREAM.fullmatch(path):
                    cause = f"a batch job has no {one_line(path)}; name a file, or use -j or -I"
                    raise errors.illegal(flag, cause)
                self._note_naming(stream[0], after_job=path.endswith(b"/"))
                path = self._file_in(path, stream[0]) if path.endswith(b"/") else path
                host = self._stream_host(flag, host)
                self._describe(**{f"{stream}_host": host, f"{stream}_path": path})
        for stream, path in (("output", self.spec.output_path), ("error", self.spec.error_path)):
            if not path:
                self._note_naming(stream[0], after_job=True)
                path = self._file_in(self.spec.work_dir.rstrip(b"/") + b"/", stream[0])
                host = self._stream_host(stream[0], self.spec.submit_host)
                self._describe(**{f"{stream}_host": host, f"{stream}_path": path})
        self._describe(
            join=join,
            stage_in=self._staged(options.stage_in),
            stage_out=self._staged(options.stage_out),
        )
        if len(self.spec.stage_in) + len(self.spec.stage_out) > input_limits.STAGED_PATHS:
            cause = f"at most {input_limits.STAGED_PATHS} paths can be staged; name a directory"
            raise errors.illegal("W", cause)

    def _undo_placing(self, options: Options) -> None:
        """`-j` and `-k` work by setting paths, so taking them back must clear those."""
        spec, keep = self.spec, options.keep
        if keep and _kept_at_home(keep) and self._caller.user != spec.user:
            raise errors.illegal("k", "only the job's owner knows their home; use -o and -e")
        released = _kept_at_home(spec.keep) - _kept_at_home(keep or spec.keep)
        parted = options.join not in (None, spec.join) and spec.output_path == spec.error_path
        for stream, path in (("output", spec.output_path), ("error", spec.error_path)):
            unnamed = path.endswith(f".{stream[0]}{self.job.number}".encode())
            if (parted and spec.join[1:] == stream[0]) or (unnamed and stream[0] in released):
                self._describe(**{f"{stream}_path": b""})

    def _note_naming(self, letter: str, *, after_job: bool) -> None:
        """Nearly every name has nothing that a node would expand, and needs no note."""
        letters = self.spec.named_after_job.replace(letter, "")
        if after_job and ("$" in self.spec.name or "^" in self.spec.name):
            letters += letter
        if letters != self.spec.named_after_job:
            self._describe(named_after_job=letters)

    def _file_in(self, folder: bytes, letter: str) -> bytes:
        # Cut so that the longest name, with an element's suffix, is still a legal file name.
        stem = self.spec.name.replace("/", "_").encode()[:224].decode(errors="ignore")
        return folder + f"{stem}.{letter}{self.job.number}".encode()

    def _stream_host(self, flag: str, name: str) -> str:
        if (host := self._host_named(name)) is not None:
            return host
        warning = f"-{flag}: {name} is not in this cluster, so the file goes to {self._caller.host}"
        self.warnings += [] if warning in self.warnings else [warning]
        return self._caller.via

    def _staged(self, files: list[tuple[bytes, str, bytes]] | None) -> tuple[Staging, ...] | None:
        found = []
        for local, name, remote in files or ():
            if b"\0" in local + remote or max(len(local), len(remote)) > input_limits.PATH_BYTES:
                raise errors.illegal("W", "a staged path is too long or holds a NUL")
            if (host := self._host_named(name)) is None:
                cause = f"files are staged only between the cluster's hosts, and {name} is not one"
                raise errors.illegal("W", cause)
            found.append(Staging(local, host, remote))
        return None if files is None else tuple(found)

    def _host_named(self, name: str) -> str | None:
        """A name with a domain must match whole. The command drops one that makes no difference."""
        cluster, caller = self._cluster, self._caller
        if name in ("", "localhost"):
            return caller.via
        known = [(caller.host, caller.via), (cluster.server.name, SERVER_HOST)]
        if name in cluster.hosts and name not in (caller.host, cluster.server.name):
            return name
        for known_name, host in chain(known, zip(cluster.hosts, cluster.hosts, strict=True)):
            if name.lower() in (known_name.lower(), known_name.lower().partition(".")[0]):
                return host
        return None

    def _take_mail(self, options: Options) -> None:
        if (addresses := options.mail_users) is not None:
            if len(addresses) > input_limits.MAIL_USERS:
                raise errors.illegal("M", f"it has more than {input_limits.MAIL_USERS} addresses")
            for address in addresses:
                check_word("M", address)
                if not _ADDRESS.fullmatch(address):
                    raise errors.illegal("M", f"{address!r} is not a mail address")
            self._describe(mail_users=tuple(addresses))
        if points := options.mail_points:
            silent = not set(points).isdisjoint("np")
            self.job.mail_points = "n" if silent else points
            if not silent and (trouble := mail_events.why_none(self._cluster)):
                self.warnings.append(f"-m: no mail will be sent, because {trouble}")


def _check_checkpoint(text: str) -> None:
    try:
        checkpoint_spec.checked(text)
    except ValueError as error:
        raise errors.illegal("c", str(error)) from None


def _kept_at_home(keep: str) -> set[str]:
    return set() if "d" in keep else set(keep) - {"n"}


def check_word(flag: str, text: str) -> None:
    if " " in text or not text.isprintable():
        raise errors.illegal(flag, f"{text[:200]!r} has white space or controls")
    if len(text) > input_limits.NAME_CHARACTERS:
        raise errors.illegal(flag, f"it is longer than {input_limits.NAME_CHARACTERS} characters")


def check_path(flag: str, path: bytes) -> None:
    if not path.startswith(b"/"):
        raise errors.illegal(flag, f"'{one_line(path[:200])}' is not absolute")
    if b"\0" in path or len(path) > input_limits.PATH_BYTES:
        raise errors.illegal(flag, "the path is too long or holds a NUL")
