"""The advice that `torsion why` gives about a job that is waiting, running or complete.

Each function gets the job as the API describes it, as `info`. Each piece of advice is one or two
whole sentences.
"""

from collections.abc import Iterator
from shlex import quote
from signal import Signals
from typing import NamedTuple

from torsion.model.job import Job, JobState
from torsion.pbs import exit_status
from torsion.pbs.units import format_duration
from torsion.protocol import api_types
from torsion.rules.explain import health_findings, host_findings, resource_reason
from torsion.rules.jobs import element_dependencies, lifecycle
from torsion.rules.jobs.element_dependencies import DEPENDENCY_COMMENT_START
from torsion.rules.nodes import node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.server.queries.job_view import JobView, holds_of

_MAX_NODES_NAMED = 3


class Diagnosis(NamedTuple):
    """What `torsion why` says about a job."""

    summary: str  # It continues a sentence that begins with the job, as in "was hung up".
    advice: list[str]


NODE_OUT_OF_MEMORY = Diagnosis(
    "was ended from outside",
    [
        "Reserve the memory that the job needs with -l mem=."
        " The job then starts only on a node where that much is free."
    ],
)
_BY_EXIT_STATUS = {
    exit_status.OVER_WALLTIME: Diagnosis(
        "was killed at its walltime",
        [
            "Ask for more time with -l walltime=."
            " To let the job save its work before it is killed, see -l signal= and -c."
        ],
    ),
    exit_status.OVER_MEMORY: Diagnosis(
        "was killed for lack of memory",
        ["Ask for more memory with -l mem=, or make the job use less."],
    ),
    exit_status.OVER_CPU_TIME: Diagnosis(
        "was killed at its limit on CPU time", ["Ask for more CPU time with -l cput=."]
    ),
    exit_status.OVER_SPOOL: Diagnosis(
        "was killed for the size of its output",
        [
            "Redirect most of the output to a file,"
            " or submit the job with -k oed so that its output is written in place."
        ],
    ),
    exit_status.SETUP_FAILED: Diagnosis(
        "could not be set up", ["Fix the cause, and submit the job again."]
    ),
    exit_status.LOST: Diagnosis(
        "was lost, so nobody knows how it ended",
        [
            "Check the job's output, and submit the job again."
            " A lost job that was submitted with -r y is requeued automatically."
        ],
    ),
    exit_status.NO_SHELL: Diagnosis(
        "could not start its shell",
        ["Check the shell that you gave with -S, or else your login shell on the node."],
    ),
    exit_status.HUNG_UP: Diagnosis("was hung up", []),
}
# A script can exit with these statuses too. They are Torsion's only if the reason has this text.
_REASON_OF_AMBIGUOUS_STATUS = {
    exit_status.NO_SHELL: "exec of shell",
    exit_status.HUNG_UP: "hung up",
}
_BY_SIGNAL = {
    Signals.SIGSEGV: "A program accessed memory that is not its own."
    " The limit on the stack, `ulimit -s`, may be too low.",
    Signals.SIGILL: "A program was probably built for a newer processor than the node has.",
    Signals.SIGKILL: "If nobody sent that signal, the node's kernel may have run out of memory.",
    Signals.SIGXFSZ: "Ask for a higher limit on file size with -l file=.",
    Signals.SIGXCPU: "Ask for more CPU time with -l pcput= or -l cput=.",
}
_BY_SHELL_STATUS = {
    exit_status.CANNOT_EXECUTE: "Status 126 means that a command could not be run."
    " Check that command's permissions.",
    exit_status.NO_INTERPRETER: "Status 127 means that a command was not found."
    " A job starts in your home directory, with the PATH of a new login; see -d and -V.",
}


# Complete jobs


def when_complete(info: api_types.Job, *, is_command: bool) -> Diagnosis:
    """Explains how a job or an element ended, from its exit status."""
    status = info.exit_status
    if status == 0:
        return Diagnosis(f"succeeded after {format_duration(info.walltime_s)}", [])
    if status is None or info.outcome == "deleted":
        when = "while it ran" if info.started_at else "before it could run"
        return Diagnosis(f"was ended {when}", [])
    if status == exit_status.DELETED:
        return Diagnosis("failed: it was stopped while it ran, although nobody deleted it", [])
    if status in _BY_EXIT_STATUS and _REASON_OF_AMBIGUOUS_STATUS.get(status, "") in info.reason:
        return _BY_EXIT_STATUS[status]
    if signal := _signal_for(status):
        summary = f"ended with exit status {status}, which stands for {signal.name}"
        hint = _BY_SIGNAL.get(signal)
    elif is_command:
        summary = f"failed with exit status {status}"
        hint = None
    else:
        summary = f"failed: its script exited with {status}"
        hint = _BY_SHELL_STATUS.get(status)
    advice = [hint] if hint else []
    advice.append(
        f"The job's error output is in {info.error_path}."
        f" Read it with `torsion logs -e {quote(info.id)}`."
    )
    return Diagnosis(summary, advice)


def is_aborted(info: api_types.Job) -> bool:
    """Whether the job or element was ended because one of its dependencies could not be met."""
    return info.state == "complete" and info.reason.startswith(DEPENDENCY_COMMENT_START)


def when_aborted(info: api_types.Job) -> Diagnosis:
    parent_id, cause = _parent_and_cause(info.reason)
    why = f"which {cause.removeprefix('it ')}" if cause.startswith("it ") else f"and {cause}"
    advice = list(about_broken_dependency(info.reason))
    return Diagnosis(f"never ran, because it depends on job {parent_id}, {why}", advice)


def about_broken_dependency(comment: str) -> Iterator[str]:
    parent_id, cause = _parent_and_cause(comment)
    if cause.endswith("did not succeed"):
        parent = quote(parent_id)
        yield (
            f"`torsion why {parent}` says what went wrong there. Once that is fixed,"
            f" `torsion rerun {parent} --failed --with-dependants` runs both jobs."
        )


def _parent_and_cause(comment: str) -> tuple[str, str]:
    own_part = comment.removeprefix(DEPENDENCY_COMMENT_START).partition("; ")[0]
    parent_id, _, cause = own_part.partition(": ")
    return parent_id, cause


def about_rerun(rerun_id: str) -> str:
    return f"It has been rerun since. `torsion why {quote(rerun_id)}` says how that went."


def about_failed_elements(array_id: str) -> Iterator[str]:
    job = quote(array_id)
    yield (
        f"Read the errors with `torsion logs {job} --failed -e --prefix`. Once the cause is fixed,"
        f" `torsion rerun {job} --failed` runs only those elements again."
    )


def about_deleted_elements(array_id: str) -> str:
    return f"To run the deleted elements after all, use `torsion rerun {quote(array_id)} --failed`."


def about_aborted_dependants(job_id: str) -> str:
    return (
        "Other jobs were aborted because of this one. To submit them again as well, run"
        f" `torsion rerun {quote(job_id)} --failed --with-dependants`."
    )


def _signal_for(status: int) -> Signals | None:
    try:
        return Signals(status - exit_status.SIGNAL_BASE)
    except ValueError:
        return None


def about_undelivered_output(info: api_types.Job) -> Iterator[str]:
    if info.output_trouble and (info.output_spool or info.error_spool):
        flag = "" if info.output_spool else "-e "
        command = f"torsion logs {flag}{quote(info.id)} > FILE"
        yield f"To fetch the output from the spool, run `{command}`."


def about_slow_login(login_s: float, walltime_s: float) -> Iterator[str]:
    if walltime_s > 0 and login_s > walltime_s / 2:
        share = min(login_s / walltime_s, 1)
        yield (
            f"Logging in took {share:.0%} of the job's time. If the job needs nothing from your"
            " profile, submit it with `-l login_shell=never`."
        )


# Waiting jobs


def while_waiting(cluster: Cluster, view: JobView, info: api_types.Job) -> list[str]:
    """Says how to get a waiting job started, going by the first obstacle that applies."""
    if advice := list(_about_block(cluster, view, info)):
        return advice
    if advice := list(_about_nodes_in_reason(cluster, info)):
        return advice[:_MAX_NODES_NAMED]
    advice = about_node_faults(cluster, view.job, info)
    advice += _about_memory(cluster, view.job, info)
    if advice:
        return advice
    if info.walltime_limit_s is None:
        return [
            "With a walltime, the job could start in a gap before other jobs."
            f" Set one with `qalter -l walltime=TIME {quote(info.id)}`."
        ]
    return ["Nothing is wrong. `showbf` shows how small or short a job must be to start at once."]


def _about_block(cluster: Cluster, view: JobView, info: api_types.Job) -> Iterator[str]:
    """Yields advice if something other than the state of the nodes keeps the job from starting."""
    job = view.job
    checkpoints = cluster.progress_of(job.number, view.element)
    job_id = quote(info.id)  # A shell would take an array's brackets for a pattern.
    if job.set_aside:
        yield f"Delete the job with `qdel {job_id}`, and submit it again."
        if not job.set_aside.lasting:
            yield f"Or a manager can make the server try the job again with `qrls -h s {job_id}`."
    elif checkpoints and checkpoints.failure and not checkpoints.tied:
        yield (
            f"Fix the cause, and release the job with `qrls {job_id}`."
            f" To start it from the beginning instead, first run `qalter -c none {job_id}`."
        )
    elif holds := holds_of(view):
        option = "" if holds == "u" else f" -h {holds}"
        yield f"{_who_may_release(holds)} can release the job with `qrls{option} {job_id}`."
    elif element_dependencies.is_dependent(job, view.element) and view.state is JobState.HELD:
        yield (
            "The job starts automatically when its dependencies are met."
            f" `qalter -W depend= {job_id}` removes them."
        )
    elif lifecycle.is_early(cluster, job):
        yield f"To start the job sooner, give it another time with `qalter -a TIME {job_id}`."
    elif job.request_group.user in cluster.closed_accounts:
        yield (
            "The job starts automatically once its owner's account is open again."
            " Otherwise an operator can delete it."
        )
    elif cluster.jobs.is_deferred(job):
        yield (
            "Fix the cause. The server tries to start the job again soon,"
            f" or at once after `releasehold {job_id}`."
        )
    elif view.throttled:
        array_id = quote(cluster.job_id(job))
        yield f"To run more elements at a time, raise the limit with `qalter -t %COUNT {array_id}`."
    elif not cluster.server.scheduling:
        yield "An operator can turn scheduling on with `qmgr -c 'set server scheduling = true'`."
    elif not cluster.queues[info.queue].started:
        yield (
            f"An operator can start the queue with `qstart {info.queue}`."
            " Or you can move the job to another queue with qmove."
        )
    elif cluster.nodes and health_findings.why_never(
        cluster, cluster.pending_entry(job, view.element)
    ):
        yield "The job can never start as it is. Change it with qalter or qmove, or delete it."


def _who_may_release(holds: str) -> str:
    if "s" in holds:
        return "A manager"
    if "o" in holds:
        return "An operator"
    return "The owner"


def _about_memory(cluster: Cluster, job: Job, info: api_types.Job) -> Iterator[str]:
    if resource_reason.why_too_large_when_idle(
        cluster, cluster.effective_policy(job.request_group)
    ):
        yield f"To let the job start, {health_findings.MEMORY_REMEDY}."
    elif resource_reason.UNRESERVED_USE in info.reason:
        yield "The job starts when that memory becomes free, or sooner with a smaller -l mem=."


def _about_nodes_in_reason(cluster: Cluster, info: api_types.Job) -> Iterator[str]:
    """Yields the remedies for the closed nodes that the job's reason for waiting names."""
    if not cluster.nodes:
        yield "Add a node with `torsion token` and `torsion join`."
    words = set(info.reason.replace(":", " ").split())
    for name in sorted(words & cluster.nodes.keys()):
        node = cluster.nodes[name]
        if node.in_service and not node.excluded_users:
            continue
        for_other_users = {fault.remedy for user, fault in node.faults.items() if user != info.user}
        for finding in host_findings.of_host(cluster, node):
            if (finding.serious or node.record.offline) and finding.remedy not in for_other_users:
                yield f"For {name}: {finding.remedy}."


# Running jobs


def while_running(cluster: Cluster, view: JobView, info: api_types.Job) -> Iterator[str]:
    """Yields advice for a job that is suspended, or about the first of its nodes that is silent."""
    if view.state is JobState.SUSPENDED and "qsig" in info.reason:
        yield f"An operator can resume the job with `qsig -s resume {quote(info.id)}`."
    for name in info.nodes:
        node = cluster.nodes.get(name)
        if node and not node.answering:
            for finding in host_findings.of_host(cluster, node):
                if finding.serious:
                    yield f"For {finding.subject}: {finding.remedy}."
            return


# Jobs in any state


def about_node_faults(cluster: Cluster, job: Job, info: api_types.Job) -> list[str]:
    """Names the nodes on which the owner's jobs have failed, if that may affect this job."""
    advice = []
    for name, node in sorted(cluster.hosts.faulty.items()):
        if info.user in node.faults and _fault_affects(node, job, info):
            fault = node_faults.describe(cluster, node, info.user)
            remedy = node.faults[info.user].remedy
            advice.append(f"The fault may lie with {name}: {fault}. For {name}: {remedy}.")
            if len(advice) == _MAX_NODES_NAMED:
                break
    return advice


def _fault_affects(node: LiveNode, job: Job, info: api_types.Job) -> bool:
    name = node.record.name
    if info.state == "queued" and node_faults.is_kept_off(node, info.user):
        return True
    if f"did not start on {name}:" in job.requeue_reason:
        return True
    if info.submitted_at > node.faults[info.user].at:
        return False
    if info.elements:
        return info.elements.failed > 0
    return info.outcome == "failed" and name in info.nodes
