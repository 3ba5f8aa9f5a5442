"""Helpers for the tests that drive the scheduler through the commands."""

from tests.support.shell import wait_until

ENDLESS = "exec sleep 999"


def submit(shell, slots=1, walltime="10:00", *words):
    """Submits a job that runs until it is deleted."""
    return shell.qsub(ENDLESS, "-l", f"nodes=1:ppn={slots},walltime={walltime}", *words)


def set_policy(shell, *lines):
    for line in lines:
        shell.ok("torsion", "policy", "set", line)


def wait_for_states(shell, states):
    wait_until(lambda: shell.states("-t") == states, f"the states to be {states}")


def reason(shell, job):
    return shell.job(job).get("comment", "")


def idle_order(shell):
    """Returns the ids of the eligible jobs, as `showq -i` orders them."""
    return [line.split()[0].rstrip("*") for line in shell.ok("showq", "-i").splitlines()[2:-2]]


def estimated_start(shell, job):
    """Returns the date and time at which showstart expects the job to start."""
    return shell.ok("showstart", job).splitlines()[1].partition(" on ")[2]
