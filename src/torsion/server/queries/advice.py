"""What to do about a job that waits or has failed."""

from collections.abc import Iterator
from shlex import quote
from signal import Signals

from torsion.model.job import JobState
from torsion.pbs import exit_status
from torsion.pbs.units import format_duration
from torsion.protocol import api_types
from torsion.rules.explain import health_findings
from torsion.rules.jobs import lifecycle
from torsion.rules.state import Cluster
from torsion.server.queries import node_advice
from torsion.server.queries.job_view import JobView, holds_of

_MOST_HOSTS = 3
# By exit status: what happened, and what to do.
_ENDINGS = {
    exit_status.OVER_WALLTIME: (
        "was killed at its walltime",
        "Ask for more with -l walltime=. To save its work in time, see -l signal= and -c.",
    ),
    exit_status.OVER_MEMORY: (
        "was killed for want of memory",
        "Ask for more with -l mem=, or have it use less.",
    ),
    exit_status.OVER_CPU_TIME: (
        "was killed at its limit on CPU time",
        "Ask for more with -l cput=.",
    ),
    exit_status.OVER_SPOOL: (
        "was killed for the size of its output",
        "Redirect the bulk of it to a file, or submit with -k oed to have it written in place.",
    ),
    exit_status.SETUP_FAILED: ("could not be set up", "Mend that, and submit it again."),
    exit_status.LOST: (
        "was lost, so nobody knows how it ended",
        "Look at its output, and submit it again. With -r y, such a job is requeued by itself.",
    ),
    exit_status.NO_SHELL: (
        "could not start its shell",
        "Check -S, and your login shell on the node.",
    ),
    exit_status.HUNG_UP: ("was hung up", ""),
}
_SHARED = {exit_status.NO_SHELL: "exec of shell", exit_status.HUNG_UP: "hung up"}
_OF_SIGNALS = {
    Signals.SIGSEGV: "A program used memory that is not its own; `ulimit -s` may be too low.",
    Signals.SIGILL: "A program was probably built for a newer processor than the node has.",
    Signals.SIGKILL: "If nobody sent that signal, the node's kernel may have run out of memory.",
    Signals.SIGXFSZ: "Ask for larger files with -l file=.",
    Signals.SIGXCPU: "Ask for more with -l pcput= or -l cput=.",
}
_OF_CODES = {
    exit_status.CANNOT_EXECUTE: "126 means that a command could not be run; check its permissions.",
    exit_status.NO_INTERPRETER: "127 means that a command was not found. A job starts in your home,"
    " with a login's PATH; see -d and -V.",
}


def ending(job: api_types.Job) -> tuple[str, list[str]]:
    """What happened to a complete job or element, and the advice."""
    status, see = (
        job.exit_status,
        f"Its errors are in {job.error_path}: `torsion logs -e {quote(job.id)}`.",
    )
    if status == 0:
        return f"succeeded after {format_duration(job.walltime_s)}", []
    if status is None or status == exit_status.DELETED:
        return "was ended " + ("while it ran" if job.started_at else "before it could run"), []
    # A script may exit with these too, and then the node has given no reason.
    its_own = status in _SHARED and _SHARED[status] not in job.reason
    if status in _ENDINGS and not its_own:
        what, advice = _ENDINGS[status]
        return what, [advice] * bool(advice)
    if killer := next((it for it in Signals if it == status - exit_status.SIGNAL_BASE), None):
        return f"ended with exit status {status}, which stands for {killer.name}", _some(
            _OF_SIGNALS.get(killer), see
        )
    return f"failed: its script exited with {status}", _some(_OF_CODES.get(status), see)


def after_node_ran_out() -> tuple[str, list[str]]:
    advice = "Reserve what it needs with -l mem=, and it starts only where that much is free."
    return "was ended from outside", [advice]


def on_output(job: api_types.Job) -> Iterator[str]:
    for flag, place in (("", job.output_spool), ("-e ", job.error_spool)):
        if place and job.output_trouble:
            yield f"To fetch it from the spool: `torsion logs {flag}{quote(job.id)} > FILE`."
            return


def on_login(login_s: float, walltime_s: float) -> Iterator[str]:
    if login_s > walltime_s / 2 > 0:
        yield (
            f"Logging in took {min(login_s / walltime_s, 1):.0%} of its time. If it needs nothing"
            " from your profile, submit it with `-l login_shell=never`."
        )


def while_waiting(cluster: Cluster, view: JobView, job: api_types.Job) -> Iterator[str]:
    record, progress = view.job, cluster.progress_of(view.job.number, view.element)
    job_id = quote(job.id)  # A shell would take an array's brackets for a pattern.
    if record.set_aside:
        yield f"Delete it with `qdel {job_id}`, and submit it again."
        if not record.set_aside.lasting:
            yield f"Or a manager can have it tried again: `qrls -h s {job_id}`."
    elif progress and progress.failure and not progress.tied:
        yield f"Mend that, and `qrls {job_id}`. To start afresh, first `qalter -c none {job_id}`."
    elif holds := holds_of(view):
        who = "A manager" if "s" in holds else "An operator" if "o" in holds else "Its owner"
        yield f"{who} can release it: `qrls{f' -h {holds}' * (holds != 'u')} {job_id}`."
    elif record.dependent:
        yield f"It starts by itself when those are met. `qalter -W depend= {job_id}` drops them."
    elif lifecycle.is_early(cluster, record):
        yield f"To have it start sooner, give it another time with `qalter -a TIME {job_id}`."
    elif record.shape.user in cluster.closed_accounts:
        yield "It starts by itself once the account is back. Or an operator can delete it."
    elif cluster.jobs.is_deferred(record):
        yield f"Mend the cause. It is tried again soon, or at once after `releasehold {job_id}`."
    elif view.throttled:
        yield f"To run more at a time: `qalter -t %COUNT {quote(cluster.job_id(record))}`."
    elif not cluster.server.scheduling:
        yield "An operator can turn it on: `qmgr -c 'set server scheduling = true'`."
    elif not cluster.queues[job.queue].started:
        yield f"An operator can start it: `qstart {job.queue}`. Or move the job with qmove."
    elif cluster.nodes and health_findings.why_never(
        cluster, cluster.contender(record, view.element)
    ):
        yield "It can never start as it is. Change it with qalter or qmove, or delete it."
    elif troubles := list(_troubles_named(cluster, job))[:_MOST_HOSTS]:
        yield from troubles
    elif steps := node_advice.while_waiting(cluster, record, job):
        yield from steps
    elif job.walltime_limit_s is None:
        yield f"With a walltime it could fill a gap: `qalter -l walltime=TIME {job_id}`."
    else:
        yield "Nothing is wrong. `showbf` shows how small or short a job would start at once."


def while_running(cluster: Cluster, view: JobView, job: api_types.Job) -> Iterator[str]:
    if view.state is JobState.SUSPENDED and "qsig" in job.reason:
        yield f"An operator can resume it: `qsig -s resume {quote(job.id)}`."
    for node in filter(None, map(cluster.nodes.get, job.nodes)):
        if not node.answering:
            yield from (
                f"For {it.subject}: {it.remedy}."
                for it in health_findings.of_host(cluster, node)
                if it.serious
            )
            return


def _troubles_named(cluster: Cluster, job: api_types.Job) -> Iterator[str]:
    if not cluster.nodes:
        yield "Add a node with `torsion token` and `torsion join`."
    words = set(job.reason.replace(":", " ").split())
    for name in sorted(words & cluster.nodes.keys()):
        node = cluster.nodes[name]
        if not node.in_service or node.shunned:
            others = {fault.remedy for user, fault in node.faults.items() if user != job.user}
            yield from (
                f"For {name}: {it.remedy}."
                for it in health_findings.of_host(cluster, node)
                if (it.serious or node.record.offline) and it.remedy not in others
            )


def _some(*texts: str | None) -> list[str]:
    return [text for text in texts if text]
