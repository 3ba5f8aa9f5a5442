"""The Python API."""

import os
import secrets
import shlex
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import tzinfo
from functools import partial
from hashlib import sha256
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast, get_args

from msgspec import json
from msgspec.structs import replace

from torsion.client import history_rows, job_names, node_drains, resource_use
from torsion.client.api_arguments import (
    Stream,
    as_list,
    as_queue,
    checked,
    checked_outcomes,
    deadline,
    letter_of,
    parse_cursor,
    state_letters,
)
from torsion.client.api_session import ApiSession, pages
from torsion.client.array_failures import advice_about, group_failures
from torsion.client.array_output import ArrayFiles, ArrayOutput, ElementOutput, with_prefixes
from torsion.client.array_results import ArrayResults, FamilyResults
from torsion.client.attach import CommandResult, run_in_job
from torsion.client.job_output import OutputReader, unreachable_error
from torsion.client.rerun import RerunFields, Rerunner, RerunRequest
from torsion.client.submit.api_batches import (
    BatchSubmission,
    SubmitError,
    SubmitResult,
    issue_warnings,
)
from torsion.client.submit.api_request import JobFields, JobRequest
from torsion.client.submit.change_filter import fetch_script
from torsion.client.submit.command_request import CommandFields, CommandRequest, PreparedCommand
from torsion.client.submit.submit_message import filter_of_this_host
from torsion.client.submit.user_context import ProgramContext, TokenContext, UserContext
from torsion.model.clock import PERIOD_S
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import number_in, split_range
from torsion.protocol import api_types
from torsion.protocol.addresses import token_name
from torsion.protocol.api_types import Accepted, Event, Job, Outcome, State, UsageKey
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol import request_dicts

Row = TypeVar("Row")
# The server may take this long to say that a job has not ended yet.
_MAX_SERVER_WAIT_S = 7.0


class Client:
    """A connection to a cluster, with the rights that your commands have. Threads may share one.

    A refusal raises `PbsError`. A call waits up to `patience_s` for a server that is restarting,
    and then raises `Unreachable`. With an API `token` it acts as that token's user.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        token: str | None = None,
        patience_s: float | None = None,
    ) -> None:
        self._state_dir = StateDirectory.find() if home is None else StateDirectory(os.fspath(home))
        self._token = None if token is None else token.encode(errors="replace")[:256]
        self._patience_s = patience_s
        self._sessions: dict[threading.Thread, ApiSession] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. A later call connects again."""
        while self._sessions:
            self._sessions.popitem()[1].close()

    def submit(self, script: str, *, key: str | None = None, **fields: Unpack[JobFields]) -> str:
        """Submits a job, and returns its id once the job is safe on disk.

        The fields are those of `JobRequest`. For a day, a second call with the same `key` gets the
        first call's id, and makes no job.
        """
        (outcome,) = self.try_to_submit([JobRequest(script, **fields)], key=key)
        if isinstance(outcome.result, PbsError):
            raise outcome.result
        issue_warnings(outcome.warnings)
        return outcome.result

    def submit_many(self, jobs: Iterable[JobRequest], *, key: str | None = None) -> list[str]:
        """Submits the jobs, and returns their ids in order.

        If any is refused, the others are still submitted, and `SubmitError` has their ids.
        """
        outcomes = self.try_to_submit(jobs, key=key)
        for outcome in outcomes:
            issue_warnings(outcome.warnings)
        ids = [outcome.result for outcome in outcomes if isinstance(outcome.result, str)]
        if len(ids) < len(outcomes):
            raise SubmitError([outcome.result for outcome in outcomes])
        return ids

    def try_to_submit(
        self, jobs: Iterable[JobRequest], *, key: str | None = None
    ) -> list[SubmitResult]:
        """Like `submit_many`, but returns each job's id or refusal, and its warnings."""
        submit_filter = filter_of_this_host(self._state_dir)
        batches = BatchSubmission(self._ask, self._user_context(), submit_filter, key)
        try:
            batches.send(jobs)
        except PbsError as error:
            if batches.results:
                earlier = [outcome.result for outcome in batches.results]
                raise SubmitError([*earlier, error]) from error
            raise
        return batches.results

    def run(
        self, command: Sequence[str], *, key: str | None = None, **fields: Unpack[CommandFields]
    ) -> str:
        """Submits a command or a sweep, as `torsion run` does, and returns its id.

        The fields are those of `CommandRequest`, and `key` is as for `submit`.
        """
        request = CommandRequest(cast(list[str], command), **cast(dict[str, Any], fields))
        accepted = self.submit_command(PreparedCommand(request), key=key)
        issue_warnings(accepted.warnings)
        return accepted.id

    def submit_command(self, command: PreparedCommand, *, key: str | None = None) -> Accepted:
        """Like `run`, but also returns the warnings, and how many rows were skipped."""
        submit_filter = filter_of_this_host(self._state_dir)
        return command.submit(self._ask, self._user_context(), submit_filter, key)

    def skipped_rows(self, command: PreparedCommand) -> list[range]:
        """Returns the indices that `resume` would leave out of a sweep. It submits nothing."""
        return [range(*span) for span in command.skipped_rows(self._ask, self._user_context())]

    def rerun(self, job_id: str, **fields: Unpack[RerunFields]) -> str:
        """Makes a new job from one of yours, as `torsion rerun` does, and returns its id.

        The fields are those of `RerunRequest`.
        """
        accepted = self.resubmit(job_id, RerunRequest(**cast(dict[str, Any], fields)))
        issue_warnings(accepted.warnings)
        return accepted.id

    def resubmit(self, job_id: str, request: RerunRequest) -> Accepted:
        """Like `rerun`, but also returns the warnings, and the ids of the dependants."""
        submit_filter = filter_of_this_host(self._state_dir)
        rerunner = Rerunner(self._ask, self._describe, self._user_context(), submit_filter)
        return rerunner.rerun(self.resolve(job_id), request)

    def resolve(self, job: str) -> str:
        """Returns the id of your newest job that has this name, or for `last` of your newest job.

        An id is returned as it is. The methods that ask about one job call this themselves.
        """
        return job_names.resolve(self, job)

    def job(self, job_id: str) -> Job:
        """Returns a job, a whole array (`7[]`) or an element (`7[3]`), even long after its end."""
        return next(self._list_jobs(target=self._one_id(job_id)))

    def show(self, job_id: str, *, use: bool = True) -> api_types.JobDetails:
        """Returns a job's request, related jobs and use of resources, as `torsion show` does.

        Without `use`, it leaves out the use and the suggestion, which take long for a huge array.
        """
        details = self._describe(self._one_id(job_id))
        if not use:
            return details
        measured, suggestion = resource_use.assess(self._ask, details)
        return replace(details, use=measured, suggestion=suggestion)

    def script(self, job_id: str) -> bytes:
        """Returns the script of one of your jobs. For a command, that is its command line."""
        details = self._describe(self._one_id(job_id))
        # A command has no script, but this request is what refuses other users.
        script = fetch_script(self._ask, details.job.id)
        return f"{shlex.join(details.arguments)}\n".encode() if details.is_command else script

    def jobs(
        self, *, user: str | None = None, queue: str = "", states: Iterable[State] = ()
    ) -> Iterator[Job]:
        """Yields the jobs that `qstat` lists, oldest first."""
        return self._list_jobs(
            target=as_queue(queue), users=[user] if user else [], states=state_letters(states)
        )

    def elements(
        self,
        array_id: str,
        *,
        first: int = 0,
        states: Iterable[State] = (),
        outcomes: Iterable[Outcome] = (),
        node: str = "",
        since: float = 0,
    ) -> Iterator[Job]:
        """Yields an array's elements in order, from index `first`. The filters are `search`'s."""
        found = self._list_jobs(
            target=self._one_id(array_id),
            elements=True,
            resume=(0, first),
            states=state_letters(states),
            outcomes=checked_outcomes(outcomes),
            nodes=[node] if node else [],
            ended_after=float(since),
        )
        # The first page is fetched now, so that an unknown id is refused at once.
        return chain(list(islice(found, 1)), found)

    def element_map(self, array_id: str) -> list[api_types.MapCell]:
        """Divides an array into 1,000 cells at most, and counts the elements of each by state."""
        lines = self._ask({"type": "maparray", "job": self._one_id(array_id)})["lines"]
        return [json.decode(line, type=api_types.MapCell) for line in lines]

    def search(
        self,
        text: str = "",
        *,
        user: str = "",
        queue: str = "",
        states: Iterable[State] = (),
        outcomes: Iterable[Outcome] = (),
        node: str = "",
        since: float = 0,
        elements: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> tuple[list[Job], str | None]:
        """Returns a page of all remembered jobs, newest first, and the next cursor or None.

        `text` is a part of a name, or a whole job number, user, account or node. `since` selects
        what has ended since then.

        With `elements`, the filters test each element of an array. Many matching elements may then
        come as one `Job` for their array, whose `matches` counts them.
        """
        request: request_dicts.SearchJobsDict = {
            "type": "search",
            "text": text,
            "user": user,
            "queue": queue,
            "states": state_letters(states),
            "outcomes": checked_outcomes(outcomes),
            "node": node,
            "ended_after": float(since),
            "elements": elements,
        }
        if cursor is not None:
            request["resume"], request["resume_index"] = parse_cursor(cursor)
        found: list[Job] = []
        while len(found) < limit:
            request["limit"] = min(200, limit - len(found))
            reply = self._ask(request)
            found += (json.decode(line, type=Job) for line in reply["lines"])
            if reply["resume"] is None:
                return found, None
            request["resume"], request["resume_index"] = reply["resume"], reply["resume_index"]
            cursor = f"{reply['resume']}-{reply['resume_index']}"
        return found, cursor

    def history(
        self,
        *,
        since: float = 0,
        until: float = 0,
        users: Sequence[str] = (),
        groups: Sequence[str] = (),
        accounts: Sequence[str] = (),
        queue: str = "",
        name: str = "",
        nodes: Sequence[str] = (),
        first: tuple[int, int] = (0, 0),
        fold: bool = False,
        job_id: str = "",
        failed: bool = False,
        deleted: bool = False,
        with_reruns: bool = False,
    ) -> Iterator[Job]:
        """Yields the jobs and elements that ended between `since` and `until`.

        They are sorted by number and index, and start at the pair `first`. `name` is a shell
        pattern. `nodes` selects the jobs that ran on at least one of those nodes. `job_id` selects
        one job, or some of an array's elements. `failed` and `deleted` select those outcomes.
        `with_reruns` takes each element of that job from whichever of its reruns ran it last.

        With `fold`, the elements of a huge array that were deleted while they waited come as one
        `Job`, after the array's other elements. It has the array's id, and `elements` counts them.
        """
        outcomes: list[Outcome] = []
        if failed:
            outcomes.append("failed")
        if deleted:
            outcomes.append("deleted")
        list_all = partial(self._list_jobs, history=True, elements=True, ended_after=1.0)
        list_matches = partial(
            list_all,
            users=as_list(users),
            groups=as_list(groups),
            accounts=as_list(accounts),
            nodes=as_list(nodes),
            name=name,
            outcomes=outcomes,
            ended_after=max(1.0, since),
            ended_before=float(until),
        )
        if with_reruns:
            places = [(member, (number_in(member), first[1])) for member in self._family(job_id)]
            jobs = history_rows.latest_matches(
                [list_all(target=member, resume=resume) for member, resume in places],
                [list_matches(target=member, resume=resume) for member, resume in places],
            )
        else:
            target = self.resolve(job_id) if job_id else as_queue(queue)
            jobs = list_matches(target=target, resume=first, fold=fold)
        jobs = (job for job in jobs if queue.partition("@")[0] in ("", job.queue))
        return history_rows.join_folded_rows(jobs) if fold else jobs

    def usage(
        self,
        by: Sequence[UsageKey] = ("user",),
        *,
        since: float = 0,
        until: float = 0,
        users: Sequence[str] = (),
        groups: Sequence[str] = (),
        accounts: Sequence[str] = (),
        queue: str = "",
        name: str = "",
        nodes: Sequence[str] = (),
        time_zone: tzinfo | None = None,
    ) -> api_types.UsageReport:
        """Adds up what `history` would yield, as `torsion usage` does.

        It is far quicker if both times are whole quarters of an hour, and neither `name` nor
        `nodes` is given. Months are those of `time_zone`, or else of the local zone.
        """
        # This import is late because it would slow the start of every program that uses the API.
        from torsion.client import usage_report

        keys = checked(by, get_args(UsageKey))
        user_names = [user.partition("@")[0] for user in as_list(users)]
        queues = [queue.partition("@")[0]] if queue else []
        wanted = (user_names, as_list(groups), as_list(accounts), queues)
        if queue:
            # This refuses a queue that does not exist.
            self._ask(
                {"type": "describe", "kind": "queue", "names": queues, "attributes": ["enabled"]}
            )

        def read_sums(start: float, end: float) -> usage_report.Sums:
            if name or nodes or start % PERIOD_S or end % PERIOD_S:
                jobs = self.history(
                    since=start,
                    until=end,
                    name=name,
                    nodes=nodes,
                    fold=True,
                    users=users,
                    groups=groups,
                    accounts=accounts,
                    queue=queue,
                )
                return usage_report.sums_of_jobs(jobs)
            return usage_report.only(wanted, usage_report.stored_sums(self._ask, start, end))

        until = until or usage_report.FOR_EVER
        return usage_report.make_report(self._ask, read_sums, keys, since, until, time_zone)

    def wait(self, job_id: str, timeout_s: float | None = None) -> Job:
        """Returns the job when it is complete, however it ended. Raises TimeoutError."""
        give_up_at = deadline(timeout_s)
        job_id = self._one_id(job_id)
        while give_up_at - time.monotonic() > _MAX_SERVER_WAIT_S:
            if self._ask({"type": "wait", "job": job_id})["complete"]:
                break
        while (job := self.job(job_id)).state != "complete":
            if (left_s := give_up_at - time.monotonic()) <= 0:
                raise TimeoutError(f"{job.id} is still {job.state}")
            time.sleep(min(left_s, 0.1))
        return job

    def wait_all(self, job_ids: Iterable[str], timeout_s: float | None = None) -> list[Job]:
        """Like `wait`, for several jobs. The timeout is for all of them together."""
        give_up_at = deadline(timeout_s)
        job_ids = [job_ids] if isinstance(job_ids, str) else job_ids
        return [self.wait(job_id, give_up_at - time.monotonic()) for job_id in job_ids]

    def events(self, *, after: int | None = None, job_id: str = "") -> Iterator[Event]:
        """Yields events for ever, starting with those that happen after this call.

        With `after`, it starts after the event that has this `sequence`, so 0 gives all of them.
        """

        def follow(cursor: int) -> Iterator[Event]:
            while True:
                events, cursor = self.next_events(cursor, job_id)
                yield from events

        return follow(self.next_events(None, job_id)[1] if after is None else after)

    def next_events(self, after: int | None, job_id: str = "") -> tuple[list[Event], int]:
        """Returns the next events, and the next call's `after`. It waits a few seconds at most."""
        reply = self._ask({"type": "follow", "after": after, "job": job_id})
        return [json.decode(line, type=Event) for line in reply["lines"]], reply["resume"]

    def hold(self, *job_ids: str) -> list[str]:
        """Holds jobs, and returns the warnings that `qhold` would print.

        Like `qhold`, it waits for the checkpoint of a running job that takes one.
        """
        return self._change({"type": "hold", "jobs": job_ids})

    def release(self, *job_ids: str, holds: str = "u") -> list[str]:
        """Lifts holds, and returns the warnings. `holds` has letters as for `qrls -h`."""
        return self._change({"type": "hold", "jobs": job_ids, "release": True, "kinds": holds})

    def delete(self, *job_ids: str) -> None:
        self._change({"type": "delete", "jobs": job_ids})

    def why(self, job_id: str, *, failures: bool = True) -> api_types.Explanation:
        """Explains the job's state, as `torsion why` does.

        Unless `failures` is false, it also groups an array's failed elements by cause.
        """
        (line,) = self._ask({"type": "explain", "job": self.resolve(job_id)})["lines"]
        explanation = json.decode(line, type=api_types.Explanation)
        if failures and explanation.has_failed_elements:
            groups = self._failures(explanation.job_id)
            advice = [*advice_about(groups), *explanation.advice]
            return replace(explanation, failures=groups, advice=advice)
        return explanation

    def output(
        self,
        job_id: str,
        stream: Stream = "output",
        *,
        follow: bool = False,
        failed: bool = False,
        prefix: bool = False,
        with_reruns: bool = False,
    ) -> Iterator[bytes]:
        """Yields your job's output from whichever host has it. `follow` goes on until it ends.

        An array's output is that of its elements, in order. `failed` leaves out what has
        succeeded, and `prefix` starts each line with its element's index. `with_reruns` is as for
        `history`.
        """
        job_id = self.resolve(job_id)
        job = self.job(split_range(job_id)[0])
        if job.elements or with_reruns or (prefix and "[" in job.id):
            pieces = self.element_output(
                job_id, stream, follow=follow, failed=failed, with_reruns=with_reruns
            )
            return with_prefixes(pieces) if prefix else (piece.data for piece in pieces)
        if prefix:
            raise errors.UsageError(
                f"{job.id} is no array, so its lines have no index to start with"
            )
        if failed:
            job = self.wait(job.id) if follow else job
            if job.state != "complete" or job.succeeded:
                return iter(())
        return self._reader(stream).read_all(lambda: self.job(job.id), follow=follow)

    def element_output(
        self,
        array_id: str,
        stream: Stream = "output",
        *,
        follow: bool = False,
        failed: bool = False,
        with_reruns: bool = False,
        first: int = 0,
    ) -> Iterator[ElementOutput]:
        """Like `output` for an array, but yields each piece with its index, from `first` on."""

        def read_alone(element_id: str, follow: bool) -> Iterator[bytes]:
            return self._reader(stream).read_all(lambda: self.job(element_id), follow=follow)

        def has_ended_within(element_id: str, timeout_s: float | None) -> bool:
            with suppress(TimeoutError):
                return bool(self.wait(element_id, timeout_s))
            return False

        if with_reruns and follow:
            raise errors.UsageError("the output of several jobs cannot be followed together")
        if with_reruns:
            results: ArrayResults = FamilyResults(self._ask, self._family(array_id))
        else:
            results = ArrayResults(self._ask, self.resolve(array_id))
        output = ArrayOutput(results, self._files(results, stream), read_alone, has_ended_within)
        return output.read(first, failed_only=failed, follow=follow)

    def attach(
        self,
        job_id: str,
        command: Sequence[str],
        *,
        node: str = "",
        input: bytes = b"",
        timeout_s: float | None = None,
    ) -> CommandResult:
        """Runs a program inside your own running job, and returns its exit status and output."""
        return run_in_job(
            self,
            self._state_dir,
            self._token,
            job_id,
            command,
            node=node,
            input=input,
            timeout_s=timeout_s,
        )

    def read(self, job_id: str, stream: Stream = "output", offset: int = 0) -> tuple[bytes, int]:
        """Returns up to 256 kB of the output, and its whole size."""
        job = self._job_with_output(job_id)
        with closing(self._reader(stream)) as reader:
            try:
                return reader.read(job, offset)
            except OSError as error:
                raise unreachable_error(job, error) from None

    def nodes(self, *, first: int = 0, limit: int | None = None) -> list[api_types.Node]:
        """Returns the nodes, sorted by name. `first` is how many to skip."""
        return list(islice(self._iterate_info("nodes", api_types.Node, first), limit))

    def node(self, name: str) -> api_types.NodeDetails:
        """Returns one node with its jobs, their ends and its health."""
        (line,) = self._ask({"type": "inquire", "topic": "node", "name": name})["lines"]
        return json.decode(line, type=api_types.NodeDetails)

    def drain(self, node: str | Iterable[str], note: str = "") -> None:
        """Takes nodes offline, as `pbsnodes -o` does: their jobs go on, but no others start there.

        The note says why. Only operators may drain nodes.
        """
        for request in node_drains.drain_requests(self._nodes_named(as_list(node)), note):
            self._change(request)

    def undrain(self, node: str | Iterable[str]) -> None:
        """Returns nodes to service, and removes the notes that said why they were offline."""
        for request in node_drains.undrain_requests(self._nodes_named(as_list(node))):
            self._change(request)

    def findings(self) -> list[api_types.Finding]:
        """Returns what `torsion doctor` learns from the server, with serious findings first."""
        return self._fetch_info("findings", api_types.Finding)

    def counts(self) -> api_types.JobCounts:
        """Returns how many of the jobs and elements that `qstat -t` lists are in each state."""
        return self._fetch_info("counts", api_types.JobCounts)[0]

    def summary(self) -> api_types.Summary:
        return self._fetch_info("summary", api_types.Summary)[0]

    def trend(self, since: float = 0) -> list[api_types.Sample]:
        """Returns how busy the cluster has been, for up to a week."""
        return self._fetch_info("trend", api_types.Sample, max(0, int(since)))

    def schedule(self) -> list[api_types.Planned]:
        """Returns the hundred largest runs, the first pending jobs, and the reservations."""
        return self._fetch_info("schedule", api_types.Planned)

    def identity(self) -> api_types.Identity:
        """Returns the user that the server takes you for."""
        return self._fetch_info("self", api_types.Identity)[0]

    def make_token(self, lifetime_s: int, label: str = "") -> str:
        """Returns a new API token with your rights. The server keeps only its hash."""
        token = f"torsion_{secrets.token_hex(24)}"
        digest = sha256(token.encode()).digest()
        self._ask(
            {"type": "makeapitoken", "label": label, "digest": digest, "lifetime_s": lifetime_s}
        )
        return token

    def tokens(self) -> list[api_types.ApiToken]:
        """Returns your API tokens. A manager gets everyone's."""
        return self._fetch_info("api_tokens", api_types.ApiToken)

    def revoke_token(self, token: str) -> None:
        """Revokes an API token, given its id or the token itself."""
        if token.startswith("torsion_"):
            token = token_name(sha256(token.encode()).digest())
        self._ask({"type": "revokeapitoken", "name": token})

    def _ask(self, request: "request_dicts.RequestDict", request_id: bytes = b"") -> Any:
        thread = threading.current_thread()
        session = self._sessions.get(thread)
        if session is None or session.pid != os.getpid():
            self._close_sessions_of_ended_threads()
            session = ApiSession(self._state_dir, self._patience_s, self._token)
            self._sessions[thread] = session
        try:
            return session.ask(request, request_id)
        except UnicodeEncodeError as error:
            raise errors.UsageError(f"{error.object[:80]!a} is not valid text") from None

    def _close_sessions_of_ended_threads(self) -> None:
        for thread in list(self._sessions):
            # Another thread may be closing them too.
            if not thread.is_alive() and (session := self._sessions.pop(thread, None)):
                session.close()

    def _user_context(self) -> UserContext:
        return ProgramContext() if self._token is None else TokenContext(self.identity().user)

    def _list_jobs(self, **fields: "Unpack[request_dicts.ListJobsFields]") -> Iterator[Job]:
        request: request_dicts.ListJobsDict = {"type": "listjobs", "layout": "facts", **fields}
        for page in pages(self._ask, request):
            yield from (json.decode(row, type=Job) for row in page["rows"])

    def _one_id(self, job: str) -> str:
        """Resolves a name, and refuses a range of elements."""
        job_id = self.resolve(job)
        if split_range(job_id)[1]:
            raise errors.refusal(errors.BAD_JOB_ID, f"{one_line(job[:200])} is a range")
        return job_id

    def _describe(self, job_id: str) -> api_types.JobDetails:
        (line,) = self._ask({"type": "describejob", "job": job_id})["lines"]
        return json.decode(line, type=api_types.JobDetails)

    def _family(self, array_id: str) -> list[str]:
        """Returns the ids of an array's original and of all the reruns of that, oldest first."""
        details = self._describe(self._one_id(array_id))
        if details.job.elements is None:
            raise errors.UsageError("only the reruns of a whole array can be taken together")
        return details.family

    def _failures(self, array_id: str) -> list[api_types.FailureGroup]:
        details = self._describe(array_id)
        results = ArrayResults(self._ask, array_id)
        is_own = details.job.user == self.identity().user
        errors_of_own = self._files(results, "error") if is_own else None
        groups = group_failures(
            results, errors_of_own, lambda index: self.job(results.element_id(index)).row
        )
        return groups + details.cancelled

    def _files(self, results: ArrayResults, stream: Stream) -> ArrayFiles:
        return ArrayFiles(results, self._state_dir.client_socket, self._token, letter_of(stream))

    def _fetch_info(
        self, topic: "request_dicts.ClusterTopic", row: type[Row], resume: int = 0
    ) -> list[Row]:
        return list(self._iterate_info(topic, row, resume))

    def _iterate_info(
        self, topic: "request_dicts.ClusterTopic", row: type[Row], resume: int | None
    ) -> Iterator[Row]:
        while resume is not None:
            reply = self._ask({"type": "inquire", "topic": topic, "resume": resume})
            yield from (json.decode(line, type=row) for line in reply["lines"])
            resume = reply["resume"]

    def _change(
        self, request: "request_dicts.JobChangeDict | request_dicts.ManageDict"
    ) -> list[str]:
        """Asks for a change to each job, and then raises the first refusal or returns warnings."""
        reply = self._ask(request)
        for pending in reply["pending"]:
            while not self._ask(pending)["complete"]:
                pass
        if reply["problems"]:
            problem = reply["problems"][0]
            subject = problem["subject"] or problem["given"]
            raise PbsError(problem["code"], f"{problem['text']} {subject}", problem["cause"])
        return list(reply["warnings"])

    def _nodes_named(self, names: list[str]) -> list[api_types.Node]:
        if len(names) == 1:
            return [self.node(names[0]).node]
        by_name = {node.name: node for node in self.nodes()}
        for name in names:
            if name not in by_name:
                raise errors.refusal(errors.UNKNOWN_NODE, one_line(name[:200]))
        return [by_name[name] for name in names]

    def _job_with_output(self, job_id: str) -> Job:
        if (job := self.job(job_id)).elements:
            cause = f"name one of its elements, such as {next(self.elements(job.id), job).id}"
            raise errors.UsageError(f"{job.id} is an array", cause)
        return job

    def _reader(self, stream: Stream) -> OutputReader:
        return OutputReader(self._state_dir, self._token, letter_of(stream))
